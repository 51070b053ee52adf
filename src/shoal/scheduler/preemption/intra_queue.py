"""On what grounds a waiting job may have jobs of its own leaf stopped."""

import math
from collections.abc import Iterator

from shoal.records.jobs import Mode
from shoal.scheduler.preemption.candidates import CandidateCache
from shoal.scheduler.preemption.elastic_fair_share import ElasticFairShare
from shoal.scheduler.preemption.inter_queue import (
    InterQueuePreemption,
    PreemptionOption,
    heeds_priority,
)
from shoal.scheduler.preemption.snapshot import Candidate, Cost
from shoal.scheduler.preemption.victims import VictimSelection
from shoal.scheduler.state.node_partition import NodePartition
from shoal.scheduler.state.queue_state import QueueState
from shoal.scheduler.state.records import SchedulerJob
from shoal.scheduler.state.scheduler_state import SchedulerState


class IntraQueuePreemption:
    """For one leaf's turn in a round."""

    def __init__(
        self,
        state: SchedulerState,
        partition: NodePartition,
        leaf: QueueState,
        stock: CandidateCache,
        tally: VictimSelection,
        grounds: InterQueuePreemption,
    ) -> None:
        self._state, self._partition, self._leaf = state, partition, leaf
        self._stock, self._tally, self._grounds = stock, tally, grounds
        self._has_spare = any(
            count > job.request.min_workers and job.request.mode is Mode.ELASTIC
            for job, count in leaf.jobs.items()
        )
        self._lowest = math.inf  # a waiting job outranks one that runs if its priority is higher
        if heeds_priority(leaf, state.policy.preemption):
            self._lowest = min([job.request.priority for job in leaf.jobs], default=math.inf)
        self._spread: ElasticFairShare | None = None
        self._claims = 0  # when the spread was made

    def are_any(self) -> bool:
        """If not, no job that waits in the leaf has a ground."""
        return self._has_spare or self._lowest < self._leaf.pending_jobs.top_priority

    def against_own(self, job: SchedulerJob) -> Iterator[PreemptionOption]:
        """Elastic jobs that have more than their part, and jobs of lower priority."""
        partition, leaf, grace = self._partition, self._leaf, self._state.policy.preemption.grace
        if self._has_spare:
            spread = self._present_spread()
            if spread.may_favour(job) or partition.by_available.covers(job.request.resources):
                spare, has_more, wanted = spread.towards(job)
                yield PreemptionOption(spare, has_more, lambda: wanted, grace)
            else:
                self._tally.looks += spread.spare_besides(job)  # all ruled out at once
        if self._lowest >= job.request.priority:
            return
        dearest = Cost.SHRINK if job.is_growing else Cost.JOB

        def is_lower(candidate: Candidate) -> bool:
            other = self._state.jobs[candidate.job].request
            is_own = other.queue == job.request.queue
            return is_own and other.priority < job.request.priority and candidate.cost <= dearest

        lower = list(filter(is_lower, self._stock.of_leaves(partition, (leaf,))))
        yield PreemptionOption(lower, lambda _: True, lambda: job.at_most, grace)
        if self._grounds.has_excess and job.need.fits_in(leaf.guaranteed) and not job.is_growing:
            # Neither may be enough alone: its own queue's lesser jobs, and the borrowers.
            others = self._grounds.against_all_borrowers(leaf, 0)
            yield PreemptionOption(
                lower + others.candidates,
                lambda candidate: is_lower(candidate) or others.rule(candidate),
                lambda: leaf.owed(job.request.resources),
                grace,
            )

    def _present_spread(self) -> ElasticFairShare:
        if self._spread is None or self._claims != len(self._partition.nominees):
            self._spread = ElasticFairShare(
                self._leaf, self._stock.offers(self._partition, self._leaf)
            )
            self._claims = len(self._partition.nominees)
        return self._spread
