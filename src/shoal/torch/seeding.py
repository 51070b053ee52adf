"""Seeds the global random generators before each part of the user's code."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from shoal.training.context import TaskContext


def seed_from(*key: object) -> int:
    """Return a 64-bit seed that depends only on `key`, which holds numbers, strings and bytes."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest())


def seed_globals(*key: object) -> None:
    """Seed torch, `random` and NumPy from only `key`."""
    seed = seed_from(*key)
    _seed_each(seed, seed, seed)


def reseed(seed: int, function: str, context: TaskContext) -> None:
    """Seed them for one of `train`'s functions, whose results depend on this derivation."""
    position = [
        0 if index is None else index + 1 for index in (context.iteration, context.partition)
    ]
    sequence = np.random.SeedSequence(seed, spawn_key=[*position, *function.encode()])
    _seed_each(*sequence.generate_state(3, np.uint64).tolist())


def _seed_each(for_torch: int, for_python: int, for_numpy: int) -> None:
    # torch.manual_seed would queue a call, with a traceback, for each kind of idle accelerator.
    torch.default_generator.manual_seed(for_torch)
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.manual_seed_all(for_torch)
    random.seed(for_python)
    np.random.seed(for_numpy >> 32)


@contextmanager
def preserved_rng_state() -> Iterator[None]:
    """Restore the global random generators when the block ends.

    What the script draws afterwards must not depend on which partition its worker ran last.
    """
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    # Asking a GPU for its state would start it, and a worker that trains on one has done so.
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        torch.cuda.set_rng_state_all(gpus)
