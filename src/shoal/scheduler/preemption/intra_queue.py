"""Intra-queue preemption: when a pending job may preempt jobs of its own leaf queue."""

import math
from collections.abc import Iterator

from shoal.records.jobs import Mode
from shoal.scheduler.preemption.candidates import CandidateCache
from shoal.scheduler.preemption.elastic_fair_share import ElasticFairShare
from shoal.scheduler.preemption.inter_queue import (
    InterQueuePreemption,
    PreemptionOption,
    preempts_by_priority,
)
from shoal.scheduler.preemption.snapshot import Candidate, Cost
from shoal.scheduler.preemption.victims import VictimSelection
from shoal.scheduler.state.node_partition import NodePartition
from shoal.scheduler.state.queue_state import QueueState
from shoal.scheduler.state.records import SchedulerJob
from shoal.scheduler.state.scheduler_state import SchedulerState


class IntraQueuePreemption:
    """The source of preemption options within one leaf queue, for one round."""

    def __init__(
        self,
        state: SchedulerState,
        partition: NodePartition,
        leaf: QueueState,
        cache: CandidateCache,
        selection: VictimSelection,
        inter_queue: InterQueuePreemption,
    ) -> None:
        self._state, self._partition, self._leaf = state, partition, leaf
        self._cache, self._selection, self._inter_queue = cache, selection, inter_queue
        self._has_spare = any(
            count > job.request.min_workers and job.request.mode is Mode.ELASTIC
            for job, count in leaf.jobs.items()
        )
        self._lowest_priority = math.inf  # among the leaf's running jobs
        if preempts_by_priority(leaf, state.policy.preemption):
            self._lowest_priority = min(
                [job.request.priority for job in leaf.jobs], default=math.inf
            )
        self._fair_share: ElasticFairShare | None = None
        self._nominee_count = 0  # when `_fair_share` was computed

    def may_have_options(self) -> bool:
        """Quick check: False if no job pending in this leaf could preempt another of its jobs."""
        return self._has_spare or self._lowest_priority < self._leaf.pending_jobs.top_priority

    def options_for(self, job: SchedulerJob) -> Iterator[PreemptionOption]:
        """Yield a job's options: shrink oversized elastic jobs, or stop lower-priority jobs."""
        partition, leaf, grace = self._partition, self._leaf, self._state.policy.preemption.grace
        if self._has_spare:
            fair_share = self._current_fair_share()
            if fair_share.may_give_to(job) or partition.by_available.covers(job.request.resources):
                spare, has_more, wanted = fair_share.donations_to(job)
                yield PreemptionOption(spare, has_more, lambda: wanted, grace)
            else:
                self._selection.effort += fair_share.spare_of_others(job)  # all ruled out at once
        if self._lowest_priority >= job.request.priority:
            return
        max_cost = Cost.SHRINK if job.is_growing else Cost.JOB

        def is_lower(candidate: Candidate) -> bool:
            other = self._state.jobs[candidate.job].request
            is_own = other.queue == job.request.queue
            return is_own and other.priority < job.request.priority and candidate.cost <= max_cost

        lower = list(filter(is_lower, self._cache.of_leaves(partition, (leaf,))))
        yield PreemptionOption(lower, lambda _: True, lambda: job.at_most, grace)
        if (
            self._inter_queue.has_excess
            and job.need.fits_in(leaf.guaranteed)
            and not job.is_growing
        ):
            # Its queue's lower-priority jobs and the borrowing queues may only suffice together.
            others = self._inter_queue.option_against_borrowers(leaf, 0)
            yield PreemptionOption(
                lower + others.candidates,
                lambda candidate: is_lower(candidate) or others.rule(candidate),
                lambda: leaf.owed(job.request.resources),
                grace,
            )

    def _current_fair_share(self) -> ElasticFairShare:
        """Return the leaf's elastic fair share, recomputed if another job has been nominated."""
        if self._fair_share is None or self._nominee_count != len(self._partition.nominees):
            self._fair_share = ElasticFairShare(
                self._leaf, self._cache.by_job(self._partition, self._leaf)
            )
            self._nominee_count = len(self._partition.nominees)
        return self._fair_share
