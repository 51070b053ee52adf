"""A queue's usage of one node partition, and the limits on what its jobs and users may add."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from functools import lru_cache, partial
from operator import attrgetter

from shoal.records.jobs import MAX_WORKERS
from shoal.resources import NOTHING, Resources
from shoal.scheduler.policy import Queue
from shoal.scheduler.state.pending_jobs import PendingJobs
from shoal.scheduler.state.queue_shares import ResolvedShare, dominant_fraction
from shoal.scheduler.state.records import SchedulerJob

_EPSILON = 1e-9
_BY_SORT_KEY = attrgetter("sort_key")


class QueueState:
    """One queue's guarantee, maximum, usage and pending jobs on the nodes with one label."""

    def __init__(self, queue: Queue, parent: "QueueState | None") -> None:
        self.queue = queue
        # This queue and its ancestors, nearest first, without the root.
        self.chain: tuple[QueueState, ...] = (self, *parent.chain) if parent else ()
        self.by_priority = parent is not None and parent.queue.children_by_priority
        self._changed_children: set[QueueState] = set()  # children whose sort key is out of date
        self._changed_siblings: set[QueueState] = parent._changed_children if parent else set()
        self.children = [QueueState(child, self) for child in queue.children]
        self.limits_users = queue.min_user_percent < 100 or queue.user_limit_factor is not None

        self.total = self.guaranteed = self.maximum = NOTHING
        self.guaranteed_share = self.maximum_share = 0.0
        self.unrounded: tuple[float, ...] = NOTHING  # the guarantee, with fractional GPUs
        self.has_access = True
        self.is_capped = False  # its maximum, or an ancestor's, is less than the whole partition
        self.share_of_one: Callable[[Resources], float] = partial(
            Resources.dominant_share, total=NOTHING
        )

        self.used = NOTHING  # allocated, or nominated for a job that preempts others
        self.sort_key: tuple[float, ...] = ()  # among its siblings; lower is served first
        self.pending_count = 0  # pending jobs, here and below
        self.wanted = NOTHING  # the most that a leaf's pending jobs could use
        self.jobs: dict[SchedulerJob, int] = {}  # in a leaf, each job's workers that `used` counts
        self.used_by: dict[str, Resources] = {}
        self.pending_by_user: dict[str, int] = defaultdict(int)
        self.pending_jobs = PendingJobs()
        # The leaf's own limits block all its pending jobs, so cycles skip it until it changes.
        self.is_stalled = False

    def walk(self) -> Iterator["QueueState"]:
        """Yield this queue and all its descendants, parents first."""
        yield self
        for child in self.children:
            yield from child.walk()

    def pending_leaves(self, skipped: Container["QueueState"] = ()) -> Iterator["QueueState"]:
        """Yield the leaves that have pending jobs, in scheduling order, except those `skipped`."""
        ahead = self._sorted_children()[::-1]
        while ahead:
            queue_state = ahead.pop()
            if queue_state.pending_count and queue_state not in skipped:
                if queue_state.children:
                    ahead += reversed(queue_state._sorted_children())
                else:
                    yield queue_state

    def resize(self, part: ResolvedShare, total: Resources) -> None:
        """Set the guarantee and maximum from the queue's share of the partition's `total`."""
        self.total, self.has_access, self.is_stalled = total, part.has_access, False
        self.share_of_one = lru_cache(partial(Resources.dominant_share, total=total))
        self.guaranteed = total.part(part.guaranteed)
        self.unrounded = total.part_with_fractional_gpus(part.guaranteed)
        self.maximum = total.part(part.maximum)
        self.is_capped = self.maximum != total
        self.guaranteed_share = dominant_fraction(part.guaranteed, total)
        self.maximum_share = dominant_fraction(part.maximum, total)
        self._changed_siblings.add(self)

    def charge(self, job: SchedulerJob, workers: int, size: Resources | None = None) -> None:
        """Add `workers` of the job (negative to subtract) to this leaf and its ancestors.

        Each holds `size`, or else what the job asked for.
        """
        size, user = size or job.request.resources, job.request.user
        for queue_state in self.chain:
            queue_state.used = queue_state.used.plus(size, workers)
            queue_state._changed_siblings.add(queue_state)
        if self.limits_users:
            self.used_by[user] = self.used_by.get(user, NOTHING).plus(size, workers)
        if count := self.jobs.get(job, 0) + workers:
            self.jobs[job] = count
        else:
            self.jobs.pop(job, None)
        self.is_stalled = False

    def share_of(self, job: SchedulerJob, more: int = 0) -> float:
        """Return the job's dominant share of the partition, if it had `more` additional workers."""
        return self.share_of_one(job.request.resources) * (self.jobs.get(job, 0) + more)

    def headroom(self, job: SchedulerJob) -> int:
        """Return how many more of the job's workers fit under this and every ancestor's maximum."""
        size = job.request.resources
        return min(
            [size.count_left(queue_state.maximum, queue_state.used) for queue_state in self.chain]
        )

    def owed(self, size: Resources) -> int:
        """Return how many more workers of this size fit within the queue's guarantee."""
        return size.count_left(self.guaranteed, self.used)

    def allowance(self, job: SchedulerJob) -> int:
        """Return how many more workers the queue maximums and the user limit allow the job."""
        return min(self.user_headroom(job), self.headroom(job))

    def user_headroom(self, job: SchedulerJob) -> int:
        """Return how many more workers the user limit allows the job.

        As in YARN, the check comes before each grant, so a user may end one worker over the limit.
        """
        if not self.limits_users:
            return MAX_WORKERS
        user, step = job.request.user, job.request.resources.dominant_share(self.total)
        used = self.user_share(user)
        if used >= self.user_fair_limit(user, step) - _EPSILON:
            return 0
        return workers_below(user_cap(self.queue, user, self.guaranteed_share) - used, step)

    def user_share(self, user: str) -> float:
        """Return the dominant share of the partition that a user's workers in this leaf take."""
        return self.used_by.get(user, NOTHING).dominant_share(self.total)

    def user_fair_limit(self, user: str, step: float) -> float:
        """Return the share at which a user gets no more while other users have pending jobs.

        This is YARN's minimum-user-limit-percent. `step` is the share of the worker asked for.
        """
        queue = self.queue
        if queue.min_user_percent >= 100 or len(self.pending_by_user) < 2:
            return math.inf
        weights = sum(queue.user_weights.get(name, 1.0) for name in self.pending_by_user)
        even = (sum(map(self.user_share, self.pending_by_user)) + step) / (weights or 1.0)
        current = max(self.guaranteed_share, self.used.dominant_share(self.total))
        return max(even, current * queue.min_user_percent / 100) * queue.user_weights.get(user, 1.0)

    def _sorted_children(self) -> list["QueueState"]:
        if self._changed_children:
            for child in self._changed_children:
                child._update_sort_key()
            self._changed_children.clear()
            self.children.sort(key=_BY_SORT_KEY)
        return self.children

    def _update_sort_key(self) -> None:
        """Rank this queue among its siblings: the lowest used fraction of the guarantee is first.

        Under priority ordering, queues below their guarantees come first, and priority decides
        next.
        """
        used, share = self.used.dominant_share(self.total), self.guaranteed_share
        ratio = round(used / share, 9) if share else math.inf
        if self.by_priority:
            self.sort_key = ratio >= 1, -self.queue.priority, ratio, -share, used
        else:
            self.sort_key = ratio, -share, used


def user_cap(queue: Queue, user: str, guaranteed_share: float) -> float:
    """Return the largest share that one user may have, by the queue's user limit factor."""
    if queue.user_limit_factor is None or not guaranteed_share:
        return math.inf
    return guaranteed_share * queue.user_limit_factor * queue.user_weights.get(user, 1.0)


def workers_below(share: float, step: float) -> int:
    """Return how many workers, each of share `step`, can start before `share` is used up."""
    if not step or share / step >= MAX_WORKERS:
        return MAX_WORKERS
    return max(0, math.ceil(share / step - _EPSILON))
