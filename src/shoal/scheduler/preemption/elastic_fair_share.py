"""Fair sharing in a leaf queue: elastic jobs give workers above their minimum to other jobs."""

import math
from collections.abc import Mapping

from shoal.scheduler.preemption.candidates import JobCandidates
from shoal.scheduler.preemption.snapshot import Candidate
from shoal.scheduler.preemption.victims import Rule
from shoal.scheduler.state.queue_state import QueueState
from shoal.scheduler.state.records import SchedulerJob


class ElasticFairShare:
    """The spare workers of a leaf queue's elastic jobs (the donors), and who may have them.

    A spare worker is one above its job's minimum. The totals are computed once, so make a new
    instance after resources have been nominated for a job.
    """

    def __init__(self, leaf: QueueState, by_job: Mapping[SchedulerJob, JobCandidates]) -> None:
        self._leaf, self._by_job = leaf, by_job
        self._donors = [job for job, entry in by_job.items() if entry.spare]
        self._spare = sum([len(entry.spare) for entry in by_job.values()])
        self._largest_share_left = max(
            [leaf.share_of(job, -1) for job in self._donors], default=-math.inf
        )

    def spare_of_others(self, job: SchedulerJob) -> int:
        """Return the number of spare workers that the leaf's other jobs have."""
        return self._spare - (len(self._by_job[job].spare) if job in self._by_job else 0)

    def may_give_to(self, job: SchedulerJob) -> bool:
        """Quick check: False if `job` runs and no donor could give it a worker and stay level."""
        return not job.workers or self._largest_share_left >= self._leaf.share_of(job, 1) - 1e-9

    def donations_to(self, job: SchedulerJob) -> tuple[list[Candidate], Rule, int]:
        """Return other jobs' spare workers, a rule for which may go, and how many `job` may gain.

        No donor ends with a smaller share than `job`, so the two never trade places. Only to let a
        job start may a donor go lower, down to an equal share of the queue.
        """
        leaf, by_job, priority = self._leaf, self._by_job, job.request.priority
        donors = [donor for donor in self._donors if donor is not job]
        donors.sort(key=lambda donor: (-leaf.share_of(donor), by_job[donor].spare[0].sort_key))
        is_fair = leaf.queue.ordering == "fair"
        equal = sum(map(leaf.share_of, leaf.jobs)) / (len(leaf.jobs) + (job not in leaf.jobs))
        share, wanted = leaf.share_of(job), job.at_least
        if job.is_growing and donors and (step := leaf.share_of(job, 1) - share):
            gap = leaf.share_of(donors[0]) - share
            wanted = max(1, int(min(gap / 2, equal - share) / step + 1e-9))
        least = leaf.share_of(job, wanted) - 1e-9

        def has_more(donor: SchedulerJob) -> bool:
            if donor.request.priority > priority and not is_fair:
                return False
            if not job.workers and leaf.share_of(donor) > equal + 1e-9:
                return True
            return leaf.share_of(donor, -1) >= least

        # Selecting victims only lowers a donor's share, so one that cannot give yet never will.
        able = {donor.request.job: donor for donor in donors if has_more(donor)}
        spare = [candidate for donor in donors for candidate in by_job[donor].spare]
        return spare, lambda c: c.job in able and has_more(able[c.job]), wanted
