"""A call in a process that has no peers: under plain `python`, or in an independent job."""

import sys
from collections.abc import Callable, Generator
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from shoal.records.jobs import Progress
from shoal.training.checkpoint.async_checkpointer import (
    AsyncCheckpointer,
    checkpoint_on_exit,
    write_last,
)
from shoal.training.checkpoint.in_directory import DirectoryCheckpoints
from shoal.training.elastic.call import Call, Combine, Work
from shoal.training.partitions import PartitionCache
from shoal.training.replica import Replica, StateSignature, TrainingOptions
from shoal.training.worker_environment import independent_worker
from shoal.training.worker_group import WorkerGroup

if TYPE_CHECKING:
    from shoal.display.progress import InlineBar

T = TypeVar("T")


class LocalCall(Call):
    """A call whose one worker owns every partition. It has checkpoints and a progress bar."""

    def __init__(
        self, number: int, signature: StateSignature, options: TrainingOptions, replica: Replica
    ) -> None:
        super().__init__()
        self.group = WorkerGroup.alone(options.partitions)
        self.cache = PartitionCache(options.load, options.seed, options.partitions)
        self._number, self._signature = number, signature
        self._options, self._replica = options, replica
        self._directory: DirectoryCheckpoints | None = None
        self._checkpointer: AsyncCheckpointer | None = None
        self._resumed = 0
        self._bar: InlineBar | None = None

    def enter(self) -> None:
        options, replica, snapshot = self._options, self._replica, None
        if options.checkpoint is not None:
            directory = DirectoryCheckpoints(
                options.checkpoint, self._number, self._signature, options.keep_checkpoints
            )
            self._directory, snapshot = directory, directory.read(0, options.iterations)
            if worker := independent_worker():
                is_over = snapshot is not None and options.is_over(snapshot.version)
                directory.register_writer(*worker, will_write=not is_over)
            checkpointer = AsyncCheckpointer(replica, directory.write, options.checkpoint_every)
            self._checkpointer, checkpointer.is_periodic = checkpointer, True
            self.resources.enter_context(checkpoint_on_exit(replica, directory.write))
            self.resources.enter_context(checkpointer)
        replica.load_snapshot(replica.starting_point(snapshot, 0))
        self._resumed = snapshot.version.rounds if snapshot else 0
        if options.shows_bar and sys.stderr is not None and sys.stderr.isatty():
            from shoal.display.progress import InlineBar

            self._bar = self.resources.enter_context(InlineBar())

    def begin_step(self) -> bool:
        replica = self._replica
        if replica.is_over():
            if self._directory is not None:
                write_last(replica, partial(self._directory.write_result, resumed=self._resumed))
            self.resources.close()
            return False
        if self._checkpointer is not None and self._checkpointer.is_due():
            self._checkpointer.save_soon(replica.snapshot())
        if self._bar is not None and self._bar.is_due():
            number, limit = self._number, self._options.iterations
            self._bar.draw(
                Progress(call=number, rounds=replica.rounds, iterations=limit, workers=1)
            )
        return True

    def attempt(self, step: Callable[[WorkerGroup], bool]) -> None:
        step(self.group)

    def exchange(self, work: Work, combine: Combine[T]) -> Generator[int, None, T]:
        yield from work(self.group)
        return combine(self.group)[0]
