"""The scheduler's own records of nodes, jobs and workers."""

import math
from dataclasses import dataclass, field

from shoal.records.jobs import Mode
from shoal.records.nodes import NodeSpec
from shoal.resources import NOTHING, Resources
from shoal.scheduler.model import Allocation, Request


@dataclass(eq=False, slots=True)
class SchedulerNode:
    spec: NodeSpec
    usable: bool
    free: Resources  # below zero if the node has shrunk under its workers
    kept: Resources = NOTHING  # for waiting jobs, whether it is free yet or not
    available: Resources = NOTHING  # what is free and not kept
    workers: dict[int, "SchedulerWorker"] = field(default_factory=dict, repr=False)
    busy_gpus: set[int] = field(default_factory=set)
    outlook: list[tuple[float, Resources]] | None = None  # kept by `reservations`, until a change

    @property
    def held(self) -> Resources:
        return self.spec.resources.minus(self.free)


Shape = tuple[Resources, int]  # a worker's size, and how many must start at once
Placement = dict[SchedulerNode, int]  # how many workers of one job go on each node


@dataclass(eq=False, slots=True)
class SchedulerJob:
    request: Request
    at_least: int = 0
    at_most: int = 0
    shape: Shape = (NOTHING, 0)
    workers: dict[int, "SchedulerWorker"] = field(default_factory=dict)
    deadline: float = math.inf
    lossless: bool = False
    changes: int = 0  # rises when its workers come, go, are told to go, or change their pool
    nomination: Placement = field(default_factory=dict)  # room that preemption is freeing for it
    awaited: list["SchedulerWorker"] = field(
        default_factory=list
    )  # the claim lapses when these have gone
    reserved: Placement = field(default_factory=dict)  # where it last reserved
    passed_over: int = 0  # how often others have started while it reserved
    went_beyond: bool = False  # it has preempted for room beyond its queue's guarantee
    may_go_beyond: bool = True  # not once it has lost that room again, or jobs could take turns

    @property
    def is_growing(self) -> bool:
        """It runs, and what it asks for is spare capacity."""
        return self.request.mode is Mode.ELASTIC and len(self.workers) >= self.request.min_workers

    @property
    def need(self) -> Resources:
        return self.request.resources.times(self.at_least)

    def end_if_started(self, now: float) -> float:
        limit = self.request.time_limit
        return self.deadline if self.workers or limit is None else now + limit


@dataclass(eq=False, slots=True)
class SchedulerWorker:
    allocation: Allocation
    job: SchedulerJob = field(repr=False)
    node: SchedulerNode
    leaves_by: float = math.inf

    @property
    def size(self) -> Resources:
        return self.job.request.resources

    @property
    def ends_by(self) -> float:
        return min(self.leaves_by, self.job.deadline)

    def expect_gone(self, by: float) -> None:
        self.leaves_by, self.node.outlook = by, None
        self.job.changes += 1


count_in = Resources.count_in  # for preemption/
