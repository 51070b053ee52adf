"""The elastic core's interface. The loop that trains is the caller's, and it calls the core.

while call.begin_step():    join, sync, pause, checkpoint, and in the end commit
    call.attempt(...)       a step that changes nothing unless it finishes, as `iterate`'s
    call.exchange(...)      or any number of parts, between which the state changes in place
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from typing import TypeVar

from shoal.training.partitions import PartitionCache
from shoal.training.worker_group import WorkerGroup

T = TypeVar("T")

# Yields the numbers of this worker's tasks, each of which the caller does before it goes on.
Work = Callable[[WorkerGroup], Iterator[int]]
# Combines all workers' work. Returns the result, and whether any worker wants a pause.
Combine = Callable[[WorkerGroup], tuple[T, bool]]


class Call(ABC):
    """One worker's part in one call of `iterate` or `train`, or in one loop of a `Run`.

    `resources` are released when the call is committed, or else by the exception that ends it.
    """

    group: WorkerGroup  # the one that runs the current step
    cache: PartitionCache
    is_leader: bool = True

    def __init__(self) -> None:
        self.resources = ExitStack()

    @abstractmethod
    def enter(self) -> None:
        """Acquire the call's resources."""

    @abstractmethod
    def begin_step(self) -> bool:
        """Return True once the replica may take a step, or False once it has the final state.

        The replica may have been loaded with a later state meanwhile.
        """

    @abstractmethod
    def attempt(self, step: Callable[[WorkerGroup], bool]) -> None:
        """Run a whole step, which returns whether to pause. A lost peer abandons it."""

    @abstractmethod
    def exchange(self, work: Work, combine: Combine[T]) -> Generator[int, None, T]:
        """Share out work and combine it, until that has succeeded on every surviving worker.

        Once any worker has returned from here, all survivors return the same result. `work` is
        called again for each new group, and should skip what this worker has done already.
        """
