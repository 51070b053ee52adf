"""`shoal.torch.Run`: an ordinary training loop, elastic and with the same bits on any workers."""

import os
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

from shoal.errors import InvalidArgument
from shoal.torch.data.batches import Batches, Span
from shoal.torch.data.sources import batches_of
from shoal.torch.loop import misuse
from shoal.torch.loop.evaluation import Evaluation
from shoal.torch.loop.gpu_placement import warn_of_wrong_gpu
from shoal.torch.loop.loop import LEFT_EARLY, Loop
from shoal.torch.loop.progress import Progress
from shoal.torch.loop.replica import TorchReplica
from shoal.torch.loop.step import Step, StepBatches
from shoal.torch.loop.steps import Steps
from shoal.torch.seeding import preserved_rng_state
from shoal.torch.state.entries import Entry
from shoal.torch.state.listing import entries_of
from shoal.torch.state.run_state import RunState
from shoal.training import arguments
from shoal.training.context import fixed_threads
from shoal.training.replica import TrainingOptions
from shoal.training.worker_environment import worker_environment

T = TypeVar("T")

_REMEDY = "Change parameters after the inner loop, where every worker does."


class Run:
    """A context in which a training loop runs on however many workers its job has.

        with Run({"model": model, "optimizer": optimizer}, partitions=8) as run:
            for step in run.steps(loader, epochs=10):
                for x, y in step:
                    criterion(model(x), y).backward()
                optimizer.step()

    The result is bitwise identical for any number of workers, whichever of them die on the way.

    Args:
        state: All that the loop remembers, by name. A value has `state_dict` and
            `load_state_dict`, or is a tensor, a `torch.Generator`, or a dict or list of plain
            values. All are restored in place.
        partitions: Batches in one step. The exact result depends on this number.
        seed: With the step and the batch, it seeds the global random generators.
        checkpoint: A directory to save to and resume from, also across jobs.
        checkpoint_every: Seconds between background checkpoints.
        keep_checkpoints: How many of the latest to keep in that directory.
        threads: Threads of torch and the math libraries. The exact result depends on this number.
        round_timeout: Replace a worker that spends more seconds than this on one step.
        rebalance: Move batches away from a worker that is steadily slower.
    """

    def __init__(
        self,
        state: Mapping[str, Any],
        *,
        partitions: int = 8,
        seed: int = 0,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: float = 60.0,
        keep_checkpoints: int = 2,
        threads: int = 1,
        round_timeout: float | None = None,
        rebalance: bool = True,
    ) -> None:
        self._options = arguments.training_options(
            partitions=partitions,
            iterations=None,
            seed=seed,
            threads=threads,
            load=None,
            checkpoint=checkpoint,
            checkpoint_every=checkpoint_every,
            keep_checkpoints=keep_checkpoints,
            round_timeout=round_timeout,
            rebalance=rebalance,
        )
        entries_of(state)  # so that a wrong state is refused here
        self._given = state
        self._context: AbstractContextManager[None] | None = None
        self._loop: Loop | None = None
        self._loop_resources = ExitStack()
        self._steps_done = 0  # by earlier loops
        self._progress = Progress([])  # of the latest loop

    def __enter__(self) -> Self:
        if self._context is not None:
            raise InvalidArgument("this Run is already open. Make a new one.")
        self._steps_done, self._progress = 0, Progress([])
        self._loop, self._context = None, self._opened()
        self._context.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        assert self._context is not None
        try:
            self._context.__exit__(*error)
        finally:
            self._context = None

    @property
    def is_leader(self) -> bool:
        """True in one worker, which should print and save. It may change during the loop."""
        if self._loop is not None and self._loop.replica.version is not None:
            return self._loop.call.is_leader
        env = worker_environment()
        return env is None or env.worker.slot == 0

    def steps(self, loader: Any, *, epochs: int | None = None, steps: int | None = None) -> Steps:
        """Yield the steps over `loader`: for `epochs` or `steps`, or else until the loop breaks.

        `loader` is a `DataLoader`, or a sequence of batches. A worker that joins, or a run that
        resumes, begins where the others are.
        """
        self._require_open()
        epochs = None if epochs is None else arguments.whole_number("epochs", epochs, 0)
        steps = None if steps is None else arguments.whole_number("steps", steps, 0)
        source = batches_of(loader, self._options.seed)
        if source.length == 0:
            raise InvalidArgument("the loader has no batches. Check its data set and drop_last.")
        if source.length is not None and epochs is not None:
            most = epochs * -(-source.length // self._options.partitions)
            steps = most if steps is None else min(steps, most)
        options = replace(self._options, iterations=steps, shows_bar=False)
        return Steps(partial(self._steps, source, epochs, options), steps)

    def map(self, function: Callable[[Any], T], loader: Any) -> list[T]:
        """Return `[function(batch) for batch in loader]`, without gradients and in eval mode.

        Inside a step the batches are shared out among the workers, and each gets the whole list.
        Outside the loop each worker runs them all. Tensors come back on the CPU.
        """
        self._require_open()
        arguments.function("function", function)
        loop = self._loop
        if loop is not None and loop.is_in_step and not loop.is_left:
            return Evaluation(loop.replica.state, self._options, loop).map(function, loader)
        return Evaluation(RunState(self._entries()), self._options, None).map(function, loader)

    def _entries(self) -> list[Entry]:
        return entries_of(self._given)

    def _require_open(self) -> None:
        if self._context is None:
            raise InvalidArgument("a Run works inside a with block: with Run(state) as run: ...")

    @contextmanager
    def _opened(self) -> Iterator[None]:
        with preserved_rng_state(), fixed_threads(self._options.threads), self._loop_resources:
            yield
            self._close_loop()

    def _steps(
        self, source: Batches, epochs: int | None, options: TrainingOptions
    ) -> Generator[Step, None, None]:
        self._require_open()
        self._close_loop()
        entries, listed = self._entries(), dict(self._given)
        first_epoch = self._progress.epoch + bool(self._progress.batch)
        progress = self._progress = Progress(entries)
        progress.epoch = first_epoch
        state = RunState([*entries, progress])
        misuse.check_before_loop(state)

        def next_span() -> Span:
            return source.span(progress.epoch, progress.batch, options.partitions)

        def end_step() -> None:
            _require_same_entries(listed, self._given)
            progress.advance_past(span)

        replica = TorchReplica(state, options)
        replica.data = "a stream" if source.length is None else f"{source.length} batches an epoch"
        replica.is_exhausted = lambda: epochs is not None and progress.epoch - first_epoch >= epochs
        replica.sample = lambda: source.sample(next_span())
        if self._loop is not None and self._loop.replica.version is not None:
            earlier = {entry.name for entry in self._loop.replica.state.entries}
            replica.carried = {e.name for e in entries if e.is_compared and e.name in earlier}
        loop = Loop(replica, state.parameters, first_number=self._steps_done, remedy=_REMEDY)
        self._loop_resources.enter_context(closing(source))
        self._loop_resources.enter_context(misuse.watching_optimizers(loop))
        batches, is_first = StepBatches(source, loop), True
        with replica.kept_if_left(), closing(self._iterate(loop, end_step)) as steps:
            for _ in steps:
                span = next_span()
                if source.length is None:  # finding the span may have drawn from the generators
                    loop.reseed(None)
                yield Step(loop, batches, span, is_first=is_first)
                is_first = False
        source.close()

    def _iterate(
        self, loop: Loop, end_step: Callable[[], None] = lambda: None
    ) -> Generator[int, None, None]:
        """Open a loop, and yield the number of each of its steps."""
        warn_of_wrong_gpu(parameter.device for parameter in loop.replica.state.parameters)
        misuse.warn_of_unlisted_generators(loop.replica.state)
        self._loop_resources.enter_context(loop.opened())
        self._loop = loop
        try:
            while loop.begin_step():
                yield loop.number
                if not loop.is_in_step:  # the end of the block, or another loop, has closed it
                    return
                loop.end_step(end_step)
        except GeneratorExit:
            # Only the end of the block tells a `break` from an exception.
            loop.note_break(end_step)
            raise
        except BaseException as error:
            loop.failure, loop.is_left = error, True
            raise

    def _close_loop(self) -> None:
        """Commit the open loop, if a `break` left it, and release it."""
        loop = self._loop
        if loop is not None and not loop.is_committed:
            failure, loop.failure = loop.failure, None
            if loop.unraised is not None:
                raise loop.unraised
            if failure is not None:  # the script caught it, and the loop stays unfinished
                self._loop_resources.__exit__(type(failure), failure, failure.__traceback__)
                loop.is_committed = True
            elif loop.is_in_exchange:
                raise InvalidArgument(LEFT_EARLY.format(step=loop.number))
            else:
                loop.end_step(is_done=True)
                loop.begin_step()
        self._loop_resources.close()
        if loop is not None:
            self._steps_done = loop.number


def _require_same_entries(listed: dict[str, Any], state: Mapping[str, Any]) -> None:
    for name in listed.keys() | state.keys():
        if listed.get(name) is not state.get(name):
            raise InvalidArgument(
                f"state[{name!r}] was added or replaced inside the loop, where a worker that joins "
                "or resumes would not do so. List it from the start, and change it in place."
            )
