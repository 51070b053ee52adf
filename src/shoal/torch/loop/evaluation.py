"""What `Run.map` does: a function of each batch, without gradients and in eval mode."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch

from shoal.torch.data.batches import Batches, Span
from shoal.torch.data.sources import batches_of
from shoal.torch.loop.isolation import Isolation
from shoal.torch.loop.loop import Loop, plain_copy
from shoal.torch.seeding import preserved_rng_state, seed_from, seed_globals
from shoal.torch.state.buffers import set_modes
from shoal.torch.state.lock import StateLock
from shoal.torch.state.run_state import RunState
from shoal.torch.state.state_dict import from_plain
from shoal.training.replica import TrainingOptions


class Evaluation:
    """Maps over a loader: with the other workers if it is given a loop, and otherwise alone."""

    def __init__(self, state: RunState, options: TrainingOptions, loop: Loop | None) -> None:
        self._state, self._options, self._loop = state, options, loop

    def map(self, function: Callable[[Any], Any], loader: Any) -> list[Any]:
        # A seed of its own, or its data would draw what the first epoch's did.
        seed, results = seed_from(self._options.seed, "map"), []
        with closing(batches_of(loader, seed)) as source, _evaluating(self._state):
            for span in source.spans(source.length or 4 * self._options.partitions):
                results += self._map_span(function, source, span)
        return results

    def _map_span(self, function: Callable[[Any], Any], source: Batches, span: Span) -> list[Any]:
        loop = self._loop

        def expect(indices: list[int]) -> None:
            source.expect(iter([(0, span.first + index) for index in indices]))

        def task(index: int) -> Any:
            batch = source.get(0, span.first + index)
            seed_globals(self._options.seed, "map", loop and loop.number, span.first + index)
            return function(batch)

        if loop is not None:
            return loop.map(task, span.size, "run.map", expect=expect)
        isolation, results = Isolation(self._state, StateLock(defers_signals=False), ""), []
        expect(list(range(span.size)))
        with preserved_rng_state():
            for index in range(span.size):
                results.append(from_plain(plain_copy(task(index), "the result of run.map")))
                isolation.roll_back()
        return results


@contextmanager
def _evaluating(state: RunState) -> Iterator[None]:
    """Put the state's modules in eval mode for the block, and turn gradients off."""
    models = [entry.module for entry in state.modules]
    modes = [(module, module.training) for model in models for module in model.modules()]
    for model in models:
        model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        set_modes(modes)
