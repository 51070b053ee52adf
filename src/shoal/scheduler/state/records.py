"""The scheduler's mutable records of nodes, jobs and workers."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from shoal.records.jobs import Mode
from shoal.records.nodes import NodeSpec
from shoal.resources import NOTHING, Resources
from shoal.scheduler.model import Allocation, Request, Turn
from shoal.scheduler.node_choice import NodeChoice
from shoal.scheduler.spread import Spread


@dataclass(eq=False, slots=True)
class SchedulerNode:
    """A node, with its workers and its free and reserved resources."""

    spec: NodeSpec
    usable: bool
    free: Resources  # below zero if the node has shrunk under its workers
    reserved: Resources = NOTHING  # for reservations and nominations, whether free yet or not
    available: Resources = NOTHING  # free and not reserved
    workers: dict[int, "SchedulerWorker"] = field(default_factory=dict, repr=False)
    busy_gpus: set[int] = field(default_factory=set)
    # What will be free after each known end of a worker. Cached; any change resets it to None.
    free_over_time: list[tuple[float, Resources]] | None = None

    @property
    def held(self) -> Resources:
        """The resources allocated to the node's workers."""
        return self.spec.resources.minus(self.free)


# A worker's size, how many must start at once, and any demands on their spread and their nodes.
Shape = tuple[Resources, int, Spread | None, NodeChoice | None]
Placement = dict[SchedulerNode, int]  # how many workers of one job go on each node


@dataclass(eq=False, slots=True)
class SchedulerJob:
    """An admitted job, with its workers and its request for more."""

    request: Request
    turn: Turn
    counts_as: int = 1  # jobs, towards its queue's `max_jobs`
    at_least: int = 0  # how many more workers it needs at once
    at_most: int = 0  # how many more it could use; 0 unless it is pending
    shape: Shape = (NOTHING, 0, None, None)
    workers: dict[int, "SchedulerWorker"] = field(default_factory=dict)
    deadline: float = math.inf  # when its longest run ends, once it runs
    lossless: bool = False  # it can be suspended without losing work
    heeds_notice: bool = False  # it saves its work when it is told to stop
    changes: int = 0  # rises when a worker starts, ends, is told to stop or changes partition
    nomination: Placement = field(default_factory=dict)  # what preemption is freeing for it
    # The nomination lapses when these victims have gone.
    awaited: list["SchedulerWorker"] = field(default_factory=list)
    last_reservation: Placement = field(default_factory=dict)
    passed_over: int = 0  # the cycles in which other jobs started while it had a reservation
    went_beyond: bool = False  # it has preempted for resources beyond its queue's guarantee
    may_go_beyond: bool = True  # False once it loses them, lest jobs preempt each other forever

    @property
    def is_growing(self) -> bool:
        """Whether this is an elastic job that has its minimum, so further workers are optional."""
        return self.request.mode is Mode.ELASTIC and len(self.workers) >= self.request.min_workers

    @property
    def spread(self) -> Spread | None:
        return self.shape[2]

    @property
    def need(self) -> Resources:
        """The total resources of the workers that the job needs at once."""
        return self.request.resources.times(self.at_least)

    def size_on(self, node: SchedulerNode) -> Resources:
        """Return what one of the job's workers would hold on this node."""
        size, choice = self.request.resources, self.request.node_choice
        return choice.size_on(size, node.spec) if choice else size

    def count_on(self, node: SchedulerNode, free: Resources) -> int:
        """Return how many of the job's workers may go in `free` on this node."""
        size, choice = self.request.resources, self.request.node_choice
        return choice.count_in(size, node.spec, free) if choice else size.count_in(free)

    def room(self, nodes: Iterable[tuple[SchedulerNode, Resources]]) -> list[tuple[int, int]]:
        """Return (workers that fit, number of nodes) pairs, given what each node has free."""
        size, choice = self.request.resources, self.request.node_choice
        if choice:
            return choice.room(size, ((node.spec, free) for node, free in nodes))
        return [(size.count_in(free), 1) for _, free in nodes]

    def placeable(self, room: list[tuple[int, int]]) -> int:
        """Return how many of the job's workers could be placed in this `room`."""
        return self.spread.placeable(room) if self.spread else sum(fits * n for fits, n in room)

    def end_if_started(self, now: float) -> float:
        """Return when the job's longest run would end if it got workers at `now`, or infinity."""
        limit = self.request.longest_run
        return self.deadline if self.workers or limit is None else now + limit


@dataclass(eq=False, slots=True)
class SchedulerWorker:
    """One allocation, linked to its job and its node."""

    allocation: Allocation
    job: SchedulerJob = field(repr=False)
    node: SchedulerNode
    leaves_by: float = math.inf  # the end of its grace, if it has been told to stop

    @property
    def size(self) -> Resources:
        return self.allocation.size or self.job.request.resources

    @property
    def ends_by(self) -> float:
        """The latest time at which the worker ends, by its grace or its job's time limit."""
        return min(self.leaves_by, self.job.deadline)

    def expect_gone(self, by: float) -> None:
        """Record the time by which the worker, having been told to stop, will have exited."""
        self.leaves_by, self.node.free_over_time = by, None
        self.job.changes += 1
