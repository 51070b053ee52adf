"""Makes the job's leader, whichever worker that is at the moment, Lightning's rank zero."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from lightning.pytorch.utilities import rank_zero_only

from shoal.lightning.loggers import CsvHistory
from shoal.torch.loop.loop import Loop
from shoal.torch.seeding import preserved_rng_state
from shoal.training.worker_environment import worker_environment

T = TypeVar("T")


class Leadership:
    """Whether this worker is the one that logs and saves. Before any `fit`, the job's first is."""

    def __init__(self) -> None:
        env = worker_environment()
        self.is_leader = env is None or (env.worker.slot, env.worker.attempt) == (0, 0)
        self.histories: list[CsvHistory] = []
        self._loop: Loop | None = None
        self._may_write = False
        self.set_rank()

    def set_rank(self) -> None:
        """Replace the rank that Lightning has read from RANK, or from a scheduler's variables."""
        rank_zero_only.rank = int(not self.is_leader)  # type: ignore[attr-defined]

    def take(self, is_leader: bool, *, may_write: bool = True) -> None:
        self.is_leader = is_leader
        self.set_rank()
        for history in self.histories:
            history.set_writing(is_leader and may_write)

    def refresh(self, *, is_forced: bool = False) -> None:
        """Follow a change of leader. `is_forced` has the leader write its files anew."""
        if self._loop is not None:
            is_leader = self._loop.call.is_leader
            if is_forced or is_leader != self.is_leader:
                self.take(is_leader, may_write=is_forced or self._may_write)
                self._may_write |= is_forced

    @contextmanager
    def following(self, loop: Loop) -> Iterator[None]:
        """Follow the loop's leader. Nothing is written before a forced `refresh`."""
        self._loop, self._may_write = loop, False
        try:
            yield
        finally:
            self._loop = None

    @contextmanager
    def apart(self) -> Iterator[None]:
        """Run a block that the other workers do not, and which is to log and save nothing."""
        loop, self._loop = self._loop, None
        self.take(False)
        try:
            yield
        finally:
            self._loop = loop

    def on_leader(self, function: Callable[[], T], name: str) -> T:
        """Return the leader's result of `function`, or outside a step this worker's own."""
        loop = self._loop
        if loop is None or not loop.is_in_step or loop.is_in_exchange:
            return function()

        def lead() -> T:
            self.refresh()
            with preserved_rng_state():
                return function()

        result = loop.on_leader(lead, name)
        self.refresh()
        return result
