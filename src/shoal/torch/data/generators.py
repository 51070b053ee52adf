"""Seeds the random generators that a data set, a transform or a sampler owns."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from shoal.torch.data.attributes import reachable
from shoal.torch.seeding import seed_from, seed_globals

T = TypeVar("T")

_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class Generators:
    """The global generators, and those that some objects refer to."""

    def __init__(self, *owners: Any) -> None:
        self._owned = [
            (path, found)
            for path, found in reachable(*owners)
            if isinstance(found, _KINDS)
            and not isinstance(found, random.SystemRandom)
            and found is not torch.default_generator
        ]

    def call(self, key: tuple[object, ...], function: Callable[..., T], *arguments: Any) -> T:
        """Call a function with all of them seeded from `key`.

        The owned ones are put back afterwards, since the run's state may list them too.
        """
        seed_globals(*key)
        restorers = [_seed(generator, seed_from(*key, path)) for path, generator in self._owned]
        try:
            return function(*arguments)
        finally:
            for restore in reversed(restorers):
                restore()


def _seed(generator: Any, seed: int) -> Callable[[], object]:
    """Seed a generator, and return a function that undoes this."""
    restore: Callable[[], object]
    if isinstance(generator, np.random.Generator):
        bits: Any = generator.bit_generator
        restore = partial(setattr, bits, "state", bits.state)
        bits.state = type(bits)(seed).state
    elif isinstance(generator, random.Random):
        restore = partial(generator.setstate, generator.getstate())
        generator.seed(seed)
    elif isinstance(generator, torch.Generator):
        restore = partial(generator.set_state, generator.get_state())
        generator.manual_seed(seed)
    else:
        restore = partial(generator.set_state, generator.get_state())
        generator.seed(seed >> 32)
    return restore
