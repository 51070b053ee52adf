"""One step of a `Run`, as the user's loop sees it."""

import math
import numbers
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import count
from typing import Any

from shoal.errors import InvalidArgument
from shoal.torch.data.batches import Batches, Span
from shoal.torch.loop.exchanges import owners_for
from shoal.torch.loop.loop import Loop, Outcome
from shoal.torch.loop.misuse import watching_backward
from shoal.training.metrics.recording import log_numbers
from shoal.training.worker_group import WorkerGroup

_WATCH_EVERY = 64  # steps between looks for parameters that the state does not list


class StepBatches:
    """A loop's batches, with the source kept informed of those that this worker needs next."""

    def __init__(self, source: Batches, loop: Loop) -> None:
        self.source, self._loop = source, loop
        self._group: WorkerGroup | None = None

    def get(self, span: Span, partition: int) -> Any:
        """Return a batch of the current step, with the generators seeded for its task."""
        if self._loop.call.group is not self._group:
            self._group = self._loop.call.group
            self.source.expect(self._upcoming(self._group, span, partition))
        self.source.hold(span)
        batch = self.source.get(span.epoch, span.first + partition)
        self._loop.reseed(partition)  # making it may have drawn from them
        return batch

    def _upcoming(self, group: WorkerGroup, span: Span, start: int) -> Iterator[tuple[int, int]]:
        for _ in count():
            owners = owners_for(group, span.size)
            mine = [at for at in range(start, span.size) if owners[at] == group.mesh.rank]
            yield from ((span.epoch, span.first + at) for at in mine)
            if not mine and not start and span.first == 0:
                return  # no step of an epoch has a batch for this worker
            place = (span.epoch + 1, 0) if span.ends_epoch else (span.epoch, span.first + span.size)
            span, start = self.source.span(*place, len(group.owners)), 0


class Step:
    """One optimizer step's batches. Iterating over it yields this worker's share of them.

    When the iteration ends, every worker's `grad` is the mean over all the step's batches. If a
    worker dies, the iteration yields that worker's batches too.

    Attributes:
        number: Counts from 0 over the whole run.
        epoch: Counts from 0.
        ends_epoch: Whether this is its epoch's last step.
        metrics: After the inner loop, the mean of each logged number over the step's batches.
            They are also logged as the job's metrics.
    """

    def __init__(self, loop: Loop, batches: StepBatches, span: Span, *, is_first: bool) -> None:
        self.number, self.epoch, self.ends_epoch = loop.number, span.epoch, span.ends_epoch
        self.metrics: dict[str, float] = {}
        self._loop, self._batches, self._span = loop, batches, span
        self._is_first = is_first
        self._logged: dict[str, float] | None = None  # by the running batch

    def __repr__(self) -> str:
        return f"<Step {self.number}, of epoch {self.epoch}>"

    def __iter__(self) -> Iterator[Any]:
        loop, size, logs = self._loop, self._span.size, dict[int, Any]()
        if loop.is_left or not loop.is_in_step or loop.number != self.number:
            raise InvalidArgument(
                f"step {self.number} is over. Iterate over each step in the body of the outer loop."
            )
        is_watched = self._is_first or self.number % _WATCH_EVERY == 0
        watch = watching_backward(loop.replica.state) if is_watched else nullcontext()
        outcome = Outcome(
            loop.backward_pass(size, "the inner loop", logs, checks_values=self._is_first)
        )
        with watch, outcome as partitions:
            for partition in partitions:
                self._logged = logs[partition] = {}
                yield self._batch(partition)
        self._logged = None
        outcome.value.gradients.set_grads(divisor=size)
        self._average(outcome.value.values)
        # Every worker reports them, so that none is lost with a worker that dies.
        log_numbers(self.metrics, self.number)

    def log(self, **values: Any) -> None:
        """Record numbers for the current batch. Outside the inner loop they are the step's own."""
        logged = self.metrics if self._logged is None else self._logged
        for name, value in values.items():
            logged[name] = _number(name, value)
        if logged is self.metrics:
            log_numbers({name: logged[name] for name in values}, self.number)

    def _batch(self, partition: int) -> Any:
        return self._batches.get(self._span, partition)

    def _average(self, logs: list[dict[str, float]]) -> None:
        for name in dict.fromkeys(name for logged in logs for name in logged):
            found = [logged[name] for logged in logs if name in logged]
            is_finite = all(map(math.isfinite, found))
            self.metrics[name] = (math.fsum(found) if is_finite else sum(found)) / len(found)


def _number(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) and math.prod(getattr(value, "shape", [0])) != 1:
        got = getattr(value, "shape", f"a {type(value).__name__}")
        raise InvalidArgument(f"step.log takes single numbers, but {name} is {got}.")
    return float(value.item() if hasattr(value, "item") else value)
