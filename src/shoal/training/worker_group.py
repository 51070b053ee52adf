"""The group of connected workers that runs an iteration together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from shoal.collective import Interrupt, Mesh
from shoal.collective.algorithms.reduction_order import ReductionPlan, plan_reduction
from shoal.errors import Mismatch, PeerLost
from shoal.training.elastic.watchdog import Watchdog

_LENGTH_BYTES = 8


@dataclass(frozen=True)
class WorkerGroup:
    """One generation of workers as one of them sees it: its connections and who owns what.

    `is_provisional` says that it was formed inside a step, and lasts until that step's end.
    """

    mesh: Mesh
    generation: int
    owners: Sequence[int]  # the rank that owns each partition
    slots: Sequence[int] = (0,)  # each rank's number in the job
    interrupt: Interrupt = field(default_factory=Interrupt)
    wants_pause: Callable[[], bool] = lambda: False
    watchdog: Watchdog = field(default_factory=Watchdog)
    is_provisional: bool = False

    @classmethod
    def alone(cls, partitions: int) -> Self:
        return cls(Mesh.alone(), 0, [0] * partitions)

    @cached_property
    def leader(self) -> int:
        return self.owners[0]

    @cached_property
    def is_leader(self) -> bool:
        return self.mesh.rank == self.leader

    @cached_property
    def plan(self) -> ReductionPlan:
        return plan_reduction(self.owners, self.mesh.rank)

    @cached_property
    def share(self) -> list[int]:
        """The partitions that this worker owns."""
        return [partition for span in self.plan.subtrees for partition in range(*span)]

    def check(self) -> None:
        """Raise `PeerLost` if this generation has been interrupted."""
        if self.interrupt.is_set():
            raise PeerLost(f"generation {self.generation} is over")

    def all_gather(self, topic: str, payload: bytes = b"") -> list[memoryview]:
        """Return every rank's payload. It waits for all, so it is also a barrier.

        `topic` says what this worker is doing, as in "ended after 3 steps". If the topics differ,
        every rank raises `Mismatch`.
        """
        messages = gather(self.mesh, _joined([topic.encode(), payload]))
        everything = self.mesh.broadcast_message(_joined(messages) if messages else None, 0)
        topics, payloads = zip(*map(_split, _split(memoryview(everything))), strict=True)
        for slot, theirs in zip(self.slots, topics, strict=True):
            if theirs != topics[0]:
                raise Mismatch(
                    f"worker {self.slots[0]} {str(topics[0], 'utf-8')}, but worker {slot} "
                    f"{str(theirs, 'utf-8')}. All workers must take the same path through the "
                    "loop, so decide by values that they share, such as step.metrics, and not by "
                    "a local loss, a clock or is_leader."
                )
        return list(payloads)


def gather(mesh: Mesh, message: bytes) -> list[bytes]:
    """Gather every rank's message on rank 0. Other ranks get an empty list."""
    if mesh.rank == 0:
        return [message, *map(mesh.recv_message, range(1, mesh.size))]
    mesh.send_message(0, message)
    return []


def _joined(parts: list[bytes]) -> bytes:
    return b"".join(x for part in parts for x in (len(part).to_bytes(_LENGTH_BYTES), part))


def _split(data: memoryview) -> list[memoryview]:
    parts = []
    while data:
        end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES])
        parts.append(data[_LENGTH_BYTES:end])
        data = data[end:]
    return parts
