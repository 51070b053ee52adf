"""What one queue has and wants on the nodes with one label, and the limits that follow."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from functools import lru_cache, partial
from operator import attrgetter

from shoal.records.jobs import MAX_WORKERS
from shoal.resources import NOTHING, Resources
from shoal.scheduler.policy import Queue
from shoal.scheduler.state.pending_jobs import PendingJobs
from shoal.scheduler.state.queue_shares import ResolvedShare, largest
from shoal.scheduler.state.records import SchedulerJob

_TINY = 1e-9
_BY_TURN = attrgetter("turn")


class QueueState:
    def __init__(self, queue: Queue, parent: "QueueState | None") -> None:
        self.queue = queue
        self.chain: tuple[QueueState, ...] = (
            (self, *parent.chain) if parent else ()
        )  # up, but no root
        self.by_priority = parent is not None and parent.queue.children_by_priority
        self._moved: set[QueueState] = set()  # children whose turn is out of date
        self._moved_siblings: set[QueueState] = parent._moved if parent else set()
        self.children = [QueueState(child, self) for child in queue.children]
        self.limits_users = queue.min_user_percent < 100 or queue.user_limit_factor is not None

        self.total = self.guaranteed = self.maximum = NOTHING
        self.guaranteed_share = self.maximum_share = 0.0
        self.unrounded: tuple[float, ...] = NOTHING  # the guarantee, with its part of a GPU
        self.has_access = True
        self.share_of_one: Callable[[Resources], float] = partial(
            Resources.dominant_share, total=NOTHING
        )

        self.used = NOTHING  # held, or claimed for a job that others are giving way to
        self.turn: tuple[float, ...] = ()  # among its siblings; lower is served first
        self.waiting = 0  # jobs, here and below
        self.wanted = NOTHING  # the most that a leaf's waiting jobs could use
        self.jobs: dict[
            SchedulerJob, int
        ] = {}  # a leaf's, with the number of workers that `used` counts
        self.used_by: dict[str, Resources] = {}
        self.asking: dict[str, int] = defaultdict(int)  # waiting jobs by user
        self.pending_jobs = PendingJobs()
        self.is_stalled = False  # its own limits hold back all its jobs, until it changes

    def walk(self) -> Iterator["QueueState"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def waiting_leaves(self, skipped: Container["QueueState"] = ()) -> Iterator["QueueState"]:
        """The leaves with waiting jobs, in the order in which they are served."""
        ahead = self._children_in_turn()[::-1]
        while ahead:
            queue_state = ahead.pop()
            if queue_state.waiting and queue_state not in skipped:
                if queue_state.children:
                    ahead += reversed(queue_state._children_in_turn())
                else:
                    yield queue_state

    def resize(self, part: ResolvedShare, total: Resources) -> None:
        self.total, self.has_access, self.is_stalled = total, part.has_access, False
        self.share_of_one = lru_cache(partial(Resources.dominant_share, total=total))
        self.guaranteed = total.part(part.guaranteed)
        self.unrounded = total.part_with_fractional_gpus(part.guaranteed)
        self.maximum = total.part(part.maximum)
        self.guaranteed_share = largest(part.guaranteed, total)
        self.maximum_share = largest(part.maximum, total)
        self._moved_siblings.add(self)

    def charge(self, job: SchedulerJob, workers: int) -> None:
        """Count `workers` more, or fewer, against this leaf and all above it."""
        size, user = job.request.resources, job.request.user
        for queue_state in self.chain:
            queue_state.used = queue_state.used.plus(size, workers)
            queue_state._moved_siblings.add(queue_state)
        if self.limits_users:
            self.used_by[user] = self.used_by.get(user, NOTHING).plus(size, workers)
        if count := self.jobs.get(job, 0) + workers:
            self.jobs[job] = count
        else:
            self.jobs.pop(job, None)
        self.is_stalled = False

    def share_of(self, job: SchedulerJob, more: int = 0) -> float:
        return self.share_of_one(job.request.resources) * (self.jobs.get(job, 0) + more)

    def headroom(self, job: SchedulerJob) -> int:
        """How many more workers the maximums of this leaf and those above it allow the job."""
        size = job.request.resources
        return min(
            [size.count_left(queue_state.maximum, queue_state.used) for queue_state in self.chain]
        )

    def owed(self, size: Resources) -> int:
        """How many more workers of this size lie within its guarantee."""
        return size.count_left(self.guaranteed, self.used)

    def allowance(self, job: SchedulerJob) -> int:
        """How many more workers the maximums and the user's limit allow the job."""
        return min(self.user_headroom(job), self.headroom(job))

    def user_headroom(self, job: SchedulerJob) -> int:
        """As in YARN, the test comes before the grant: a user may end one worker over the limit."""
        if not self.limits_users:
            return MAX_WORKERS
        user, step = job.request.user, job.request.resources.dominant_share(self.total)
        used = self.user_share(user)
        if used >= self.user_part(user, step) - _TINY:
            return 0
        return workers_below(user_cap(self.queue, user, self.guaranteed_share) - used, step)

    def user_share(self, user: str) -> float:
        return self.used_by.get(user, NOTHING).dominant_share(self.total)

    def user_part(self, user: str, step: float) -> float:
        """The share at which a user gives way to the other users who wait in this leaf."""
        queue = self.queue
        if queue.min_user_percent >= 100 or len(self.asking) < 2:
            return math.inf
        weights = sum(queue.user_weights.get(name, 1.0) for name in self.asking)
        even = (sum(map(self.user_share, self.asking)) + step) / (weights or 1.0)
        current = max(self.guaranteed_share, self.used.dominant_share(self.total))
        return max(even, current * queue.min_user_percent / 100) * queue.user_weights.get(user, 1.0)

    def _children_in_turn(self) -> list["QueueState"]:
        if self._moved:
            for child in self._moved:
                child._take_turn()
            self._moved.clear()
            self.children.sort(key=_BY_TURN)
        return self.children

    def _take_turn(self) -> None:
        used, share = self.used.dominant_share(self.total), self.guaranteed_share
        ratio = round(used / share, 9) if share else math.inf
        if self.by_priority:
            self.turn = ratio >= 1, -self.queue.priority, ratio, -share, used
        else:
            self.turn = ratio, -share, used


def user_cap(queue: Queue, user: str, guaranteed_share: float) -> float:
    if queue.user_limit_factor is None or not guaranteed_share:
        return math.inf
    return guaranteed_share * queue.user_limit_factor * queue.user_weights.get(user, 1.0)


def workers_below(share: float, step: float) -> int:
    """How many workers of share `step` can each start before `share` is used up."""
    if not step or share / step >= MAX_WORKERS:
        return MAX_WORKERS
    return max(0, math.ceil(share / step - _TINY))
