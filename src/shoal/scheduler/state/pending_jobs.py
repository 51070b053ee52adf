"""The pending jobs of one leaf queue, in scheduling order."""

import heapq
import math
from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator

from shoal.scheduler.state.records import SchedulerJob, Shape

SortKey = tuple[float, ...]  # lower is served first; no two jobs have the same


def sort_key(job: SchedulerJob, is_fair: bool, share: float, past_use: float) -> SortKey:
    """Return a pending job's sort key under fair or FIFO ordering.

    Elastic jobs that only want to grow come after all jobs that have yet to start, and among them
    the one with the smallest share goes first.
    """
    request, is_growing = job.request, job.is_growing
    if is_fair:
        return is_growing, past_use, share, *job.turn
    return is_growing, -request.priority, past_use, share if is_growing else 0.0, *job.turn


class PendingJobs:
    """A sorted collection of pending jobs, grouped into equivalence classes.

    Jobs with the same user, shape and time limit form a class. If the first job of a class cannot
    start, neither can the rest, so a scheduling cycle looks only at these `heads`, however many
    jobs are pending.
    """

    def __init__(self) -> None:
        self.heads: list[tuple[SortKey, SchedulerJob]] = []  # the first job of each class, in order
        self.shapes: dict[Shape, int] = {}
        self.shortest_time_limit = math.inf  # a lower bound on the jobs' time limits
        self.fewest_cpus = math.inf  # the millicpus that the smallest job needs to start
        self._classes: dict[Hashable, list[tuple[SortKey, SchedulerJob]]] = {}
        self._places: dict[SchedulerJob, tuple[SortKey, Hashable]] = {}

    def __iter__(self) -> Iterator[SchedulerJob]:
        """Yield all jobs in order, at a cost that grows only with how many are read."""
        # A heap of the next job of each class whose head has been yielded.
        followers: list[tuple[SortKey, SchedulerJob]] = []
        at = 0
        while followers or at < len(self.heads):
            if at == len(self.heads) or (followers and followers[0] < self.heads[at]):
                _, job = heapq.heappop(followers)
            else:
                (_, job), at = self.heads[at], at + 1
            yield job
            if behind := self.next_in_class(job):
                heapq.heappush(followers, behind)

    def first_of_each_class(self, count: int) -> Iterator[SchedulerJob]:
        """Yield the first `count` jobs of each equivalence class."""
        for members in self._classes.values():
            yield from (job for _, job in members[:count])

    def count_before(self, job: SchedulerJob) -> int:
        """Return how many jobs come before this one."""
        key = self._places[job][:1]
        return sum(bisect_left(members, key) for members in self._classes.values())

    @property
    def top_priority(self) -> float:
        """The highest priority of any pending job. Valid only under FIFO ordering."""
        growing = bisect_left(self.heads, ((True,),))
        firsts = self.heads[:1] + self.heads[growing : growing + 1]
        return max([job.request.priority for _, job in firsts], default=-math.inf)

    def add(self, job: SchedulerJob, sort_key: SortKey) -> None:
        request = job.request
        # A running job has its own deadline, which decides whether it may backfill.
        longest_run = request.longest_run
        duration_key = request.job if job.workers else longest_run
        class_key = request.user, job.shape, duration_key
        self.shapes[job.shape] = alike = self.shapes.get(job.shape, 0) + 1
        if alike == 1:
            self.fewest_cpus = min(self.fewest_cpus, _cpus(job.shape))
        if longest_run is not None:
            self.shortest_time_limit = min(
                self.shortest_time_limit, 0.0 if job.workers else longest_run
            )
        self._places[job] = sort_key, class_key
        members = self._classes.setdefault(class_key, [])
        if not members or sort_key < members[0][0]:
            if members:
                del self.heads[bisect_left(self.heads, members[0][:1])]
            insort(self.heads, (sort_key, job))
        insort(members, (sort_key, job))

    def remove(self, job: SchedulerJob) -> None:
        sort_key, class_key = self._places.pop(job)
        self.shapes[job.shape] = alike = self.shapes[job.shape] - 1
        if not alike:
            del self.shapes[job.shape]
            if _cpus(job.shape) == self.fewest_cpus:
                self.fewest_cpus = min(map(_cpus, self.shapes), default=math.inf)
        if not self._places:
            self.shortest_time_limit = math.inf
        members = self._classes[class_key]
        at = bisect_left(members, (sort_key,))
        del members[at]
        if at == 0:
            del self.heads[bisect_left(self.heads, (sort_key,))]
            if members:
                insort(self.heads, members[0])
            else:
                del self._classes[class_key]

    def next_in_class(self, job: SchedulerJob) -> tuple[SortKey, SchedulerJob] | None:
        """Return the next job in this job's equivalence class, with its sort key, or None."""
        sort_key, class_key = self._places[job]
        members = self._classes[class_key]
        at = bisect_left(members, (sort_key,)) + 1
        return members[at] if at < len(members) else None


def _cpus(shape: Shape) -> int:
    size, count, _, _ = shape
    return size.millicpus * count
