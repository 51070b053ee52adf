"""Sharing the spare workers of a leaf's elastic jobs with its other jobs."""

import math
from collections.abc import Mapping

from shoal.scheduler.preemption.candidates import JobCandidates
from shoal.scheduler.preemption.snapshot import Candidate
from shoal.scheduler.preemption.victims import Rule
from shoal.scheduler.state.queue_state import QueueState
from shoal.scheduler.state.records import SchedulerJob


class ElasticFairShare:
    """How a leaf is divided among its jobs. Make a new one when a job has been given room."""

    def __init__(self, leaf: QueueState, offers: Mapping[SchedulerJob, JobCandidates]) -> None:
        self._leaf, self._offers = leaf, offers
        self._givers = [job for job, offer in offers.items() if offer.spare]
        self._spare = sum([len(offer.spare) for offer in offers.values()])
        self._most_left = max([leaf.share_of(job, -1) for job in self._givers], default=-math.inf)

    def spare_besides(self, job: SchedulerJob) -> int:
        return self._spare - (len(self._offers[job].spare) if job in self._offers else 0)

    def may_favour(self, job: SchedulerJob) -> bool:
        """False if it is plain that nobody may give, as in a leaf that is even already."""
        return not job.workers or self._most_left >= self._leaf.share_of(job, 1) - 1e-9

    def towards(self, job: SchedulerJob) -> tuple[list[Candidate], Rule, int]:
        """The others' spare workers, which of them may go, and for how many workers of the job.

        No giver ends with less than the taker, so the two never trade places. Only to let a job
        start may a giver go lower, down to an equal part of the queue.
        """
        leaf, offers, priority = self._leaf, self._offers, job.request.priority
        givers = [giver for giver in self._givers if giver is not job]
        givers.sort(key=lambda giver: (-leaf.share_of(giver), offers[giver].spare[0].turn))
        is_fair = leaf.queue.ordering == "fair"
        equal = sum(map(leaf.share_of, leaf.jobs)) / (len(leaf.jobs) + (job not in leaf.jobs))
        share, wanted = leaf.share_of(job), job.at_least
        if job.is_growing and givers and (step := leaf.share_of(job, 1) - share):
            gap = leaf.share_of(givers[0]) - share
            wanted = max(1, int(min(gap / 2, equal - share) / step + 1e-9))
        least = leaf.share_of(job, wanted) - 1e-9

        def has_more(giver: SchedulerJob) -> bool:
            if giver.request.priority > priority and not is_fair:
                return False
            if not job.workers and leaf.share_of(giver) > equal + 1e-9:
                return True
            return leaf.share_of(giver, -1) >= least

        # Picks only lower a giver's share, so one that cannot give now never will.
        able = {giver.request.job: giver for giver in givers if has_more(giver)}
        spare = [candidate for giver in givers for candidate in offers[giver].spare]
        return spare, lambda c: c.job in able and has_more(able[c.job]), wanted
