"""What a round of preemption decides on: the queues' amounts, and the workers that could go."""

from dataclasses import dataclass, field
from enum import IntEnum

from msgspec import Struct

from shoal.resources import NOTHING, Resources
from shoal.scheduler.policy import Queue

LeafKey = tuple[str, str]  # a queue's path, and a label


@dataclass(eq=False)
class QueueSnapshot:
    """A queue on the nodes with one label. `used` and `pending` both include `reserved`."""

    queue: Queue
    guaranteed: Resources
    maximum: Resources
    used: Resources = NOTHING
    pending: Resources = NOTHING
    reserved: Resources = NOTHING
    children: list["QueueSnapshot"] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.unreserved = at_least_zero(self.pending.minus(self.reserved))
        for child in self.children:
            self.used = self.used.plus(child.used)
            self.pending = self.pending.plus(child.pending)
            self.unreserved = self.unreserved.plus(child.unreserved)


class Cost(IntEnum):
    SHRINK = 1  # an elastic job goes on with one worker fewer
    SUSPEND = 2  # an elastic job saves its state and waits
    WORKER = 3  # one independent worker loses its work
    JOB = 4  # a whole job does


class WorkerSnapshot(Struct, eq=False):
    """The room of one worker."""

    serial: int
    leaf: LeafKey
    node: str
    size: Resources


class Candidate(Struct, eq=False):
    """Workers that can only go together."""

    job: str
    slots: tuple[WorkerSnapshot, ...]  # the first is the newest on the nodes in question
    cost: Cost
    seniority: tuple[float, ...]  # of its job; lower goes first
    borrowed: bool = False  # it runs on labelled nodes that it did not ask for
    spare: int = 0  # for SHRINK, how many of its job's workers may go
    leaf: LeafKey = ("", "")  # this and the next follow from the rest
    turn: tuple[float, ...] = ()  # lower goes first

    def __post_init__(self) -> None:
        self.leaf = self.slots[0].leaf
        self.turn = self.cost, not self.borrowed, *self.seniority, -self.slots[0].serial


def at_least_zero(amount: Resources) -> Resources:
    return Resources(max(0, amount[0]), max(0, amount[1]), max(0, amount[2]))
