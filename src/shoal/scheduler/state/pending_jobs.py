"""The waiting jobs of one leaf, in the order in which they are served.

Jobs that ask for the same thing share a lane. If a lane's first job cannot start, neither can the
rest, so the search for a job to start looks at one job of each kind, however many wait.
"""

import heapq
import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Hashable, Iterator

from shoal.scheduler.state.records import SchedulerJob, Shape

SortKey = tuple[float, ...]  # lower is served first; no two jobs have the same


def sort_key(job: SchedulerJob, is_fair: bool, share: float, past_use: float) -> SortKey:
    """Growth comes after all jobs that wait to start, and goes to the smallest job first."""
    request, is_growing = job.request, job.is_growing
    if is_fair:
        return is_growing, past_use, share, request.order
    return is_growing, -request.priority, past_use, share if is_growing else 0.0, request.order


class PendingJobs:
    def __init__(self) -> None:
        self.heads: list[tuple[SortKey, SchedulerJob]] = []  # the first of each lane
        self.shapes: dict[Shape, int] = defaultdict(int)
        self.shortest = math.inf  # no waiting job's time limit is shorter
        self.fewest_cpus = math.inf  # the millicpus that the smallest job needs to start
        self._lanes: dict[Hashable, list[tuple[SortKey, SchedulerJob]]] = {}
        self._places: dict[SchedulerJob, tuple[SortKey, Hashable]] = {}

    def __iter__(self) -> Iterator[SchedulerJob]:
        """In order, and at a cost that grows only with how far it is read."""
        followers: list[
            tuple[SortKey, SchedulerJob]
        ] = []  # a heap: the next of each lane that has been met
        at = 0
        while followers or at < len(self.heads):
            if at == len(self.heads) or (followers and followers[0] < self.heads[at]):
                _, job = heapq.heappop(followers)
            else:
                (_, job), at = self.heads[at], at + 1
            yield job
            if behind := self.behind(job):
                heapq.heappush(followers, behind)

    @property
    def top_priority(self) -> float:
        """In a fifo leaf, where it is that of the first to start or of the first to grow."""
        growing = bisect_left(self.heads, ((True,),))
        firsts = self.heads[:1] + self.heads[growing : growing + 1]
        return max([job.request.priority for _, job in firsts], default=-math.inf)

    def add(self, job: SchedulerJob, sort_key: SortKey) -> None:
        request = job.request
        # A running job has an end of its own, which decides whether it may backfill.
        span = request.job if job.workers else request.time_limit
        kind = request.user, job.shape, span
        self.fewest_cpus = min(self.fewest_cpus, _cpus(job.shape))
        self.shapes[job.shape] += 1
        if request.time_limit is not None:
            self.shortest = min(self.shortest, 0.0 if job.workers else request.time_limit)
        self._places[job] = sort_key, kind
        lane = self._lanes.setdefault(kind, [])
        if not lane or sort_key < lane[0][0]:
            if lane:
                del self.heads[bisect_left(self.heads, lane[0][:1])]
            insort(self.heads, (sort_key, job))
        insort(lane, (sort_key, job))

    def remove(self, job: SchedulerJob) -> None:
        sort_key, kind = self._places.pop(job)
        self.shapes[job.shape] -= 1
        if not self.shapes[job.shape]:
            del self.shapes[job.shape]
            if _cpus(job.shape) == self.fewest_cpus:
                self.fewest_cpus = min(map(_cpus, self.shapes), default=math.inf)
        if not self._places:
            self.shortest = math.inf
        lane = self._lanes[kind]
        at = bisect_left(lane, (sort_key,))
        del lane[at]
        if at == 0:
            del self.heads[bisect_left(self.heads, (sort_key,))]
            if lane:
                insort(self.heads, lane[0])
            else:
                del self._lanes[kind]

    def behind(self, job: SchedulerJob) -> tuple[SortKey, SchedulerJob] | None:
        """The next job that asks for the same."""
        sort_key, kind = self._places[job]
        lane = self._lanes[kind]
        at = bisect_left(lane, (sort_key,)) + 1
        return lane[at] if at < len(lane) else None


def _cpus(shape: Shape) -> int:
    size, count = shape
    return size.millicpus * count
