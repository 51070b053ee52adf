"""The records that the scheduler takes and returns: requests, allocations and victims."""

from msgspec import Struct, field

from shoal.records.jobs import Mode, OnTimeLimit
from shoal.resources import Resources
from shoal.scheduler.node_choice import NodeChoice
from shoal.scheduler.spread import Spread

# A job's turn among those of equal priority, lowest first. A new job's is its `order` and 0.
Turn = tuple[int, int]

# Field names are spelt out so that renaming an attribute cannot change the job database.


class Request(Struct, frozen=True, kw_only=True):
    """The fixed properties of an admitted job. `order` rises with each submission.

    For a job on whole nodes, `resources` is the least that a worker gets on any of them.
    """

    job: str = field(name="job")
    order: int = field(name="order")
    user: str = field(name="user")
    queue: str = field(name="queue")
    label: str = field(name="label")
    mode: Mode = field(name="mode")
    min_workers: int = field(name="min_workers")
    max_workers: int = field(name="max_workers")
    resources: Resources = field(name="resources")
    priority: int = field(name="priority", default=0)
    time_limit: float | None = field(name="time_limit", default=None)
    on_time_limit: OnTimeLimit = field(name="on_time_limit", default=OnTimeLimit.FAIL)
    grace: float | None = field(name="grace", default=None)  # as asked for; see `grace_of`
    nodes: int | None = field(name="nodes", default=None)  # that a gang is spread evenly over
    node_choice: NodeChoice | None = field(name="node_choice", default=None)

    @property
    def spread(self) -> Spread | None:
        return Spread.of(self.min_workers, self.nodes) if self.nodes else None

    @property
    def longest_run(self) -> float | None:
        """The seconds for which a run may hold its resources: its time limit, and its own grace.

        The cluster's grace is left out, since a job that asks for none is taken to exit promptly.
        """
        if self.time_limit is None or not self.grace:
            return self.time_limit
        return self.time_to_notice(self.grace) + self.grace

    def time_to_notice(self, grace: float) -> float:
        """Return the seconds from a run's start until it is told to stop for its time limit."""
        assert self.time_limit is not None
        if self.on_time_limit is OnTimeLimit.FAIL:
            return self.time_limit
        # However long the grace, the job works for half of its limit.
        return max(self.time_limit - grace, self.time_limit / 2)


class Allocation(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The resources granted to one worker on one node, like a YARN container.

    `serial` is unique among live allocations, and higher for newer ones. `gpus` are device indices
    on the node, and `since` is the time of the grant.
    """

    serial: int = field(name="serial")
    job: str = field(name="job")
    node: str = field(name="node")
    gpus: tuple[int, ...] = field(name="gpus")
    since: float = field(name="since")
    size: Resources | None = field(name="size", default=None)  # set for a whole node

    def size_for(self, request: Request) -> Resources:
        """Return the resources that this allocation of the request's job holds."""
        return self.size or request.resources


class Victim(Struct, frozen=True, kw_only=True):
    """A worker to preempt for `for_job`. It is killed unless it exits within `grace` seconds."""

    allocation: Allocation
    for_job: str
    reason: str
    grace: float
