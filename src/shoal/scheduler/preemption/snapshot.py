"""The inputs of a preemption round: the queues' amounts, and the workers that could be stopped."""

from dataclasses import dataclass, field
from enum import IntEnum

from msgspec import Struct

from shoal.resources import NOTHING, Resources
from shoal.scheduler.policy import Queue

LeafKey = tuple[str, str]  # a leaf queue's path, and a node label


@dataclass(eq=False)
class QueueSnapshot:
    """A queue's guarantee, maximum, usage and demand on one node partition.

    `used` and `pending` both include `reserved`. A parent's amounts are summed from its children.
    """

    queue: Queue
    guaranteed: Resources
    maximum: Resources
    used: Resources = NOTHING
    pending: Resources = NOTHING
    reserved: Resources = NOTHING
    children: list["QueueSnapshot"] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.unreserved = self.pending.minus(self.reserved).at_least_zero()
        for child in self.children:
            self.used = self.used.plus(child.used)
            self.pending = self.pending.plus(child.pending)
            self.unreserved = self.unreserved.plus(child.unreserved)


class Cost(IntEnum):
    """What a job loses if a candidate is preempted. The cheapest candidates go first."""

    SHRINK = 1  # an elastic job goes on with one worker fewer
    SUSPEND = 2  # an elastic job checkpoints and waits
    NOTICE = 3  # a job that heeds the notice, or one independent worker of it, saves and waits
    WORKER = 4  # one independent worker loses its work
    JOB = 5  # a whole job loses its work


class WorkerSnapshot(Struct, eq=False):
    """One running worker: its allocation's serial, its leaf queue, its node and its resources."""

    serial: int
    leaf: LeafKey
    node: str
    size: Resources


class Candidate(Struct, eq=False):
    """A possible victim: one worker, or all the workers of a job that can only stop together."""

    job: str
    workers: tuple[WorkerSnapshot, ...]  # the first is the newest in the node partition
    cost: Cost
    seniority: tuple[float, ...]  # of its job; lower is preempted first
    borrowed: bool = False  # it runs on labelled nodes that it did not ask for
    spare: int = 0  # for SHRINK, how many of its job's workers may go
    leaf: LeafKey = ("", "")  # derived from the fields above, as is `sort_key`
    sort_key: tuple[float, ...] = ()  # lower is preempted first

    def __post_init__(self) -> None:
        self.leaf = self.workers[0].leaf
        self.sort_key = self.cost, not self.borrowed, *self.seniority, -self.workers[0].serial
