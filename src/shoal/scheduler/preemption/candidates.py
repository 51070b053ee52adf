"""The live cluster, put in the terms of a snapshot."""

import math
from collections.abc import Container
from operator import attrgetter
from typing import NamedTuple

from shoal.records.jobs import Mode
from shoal.resources import NOTHING, Resources
from shoal.scheduler.preemption.snapshot import (
    Candidate,
    Cost,
    LeafKey,
    QueueSnapshot,
    WorkerSnapshot,
)
from shoal.scheduler.state.node_partition import NodePartition
from shoal.scheduler.state.queue_state import QueueState
from shoal.scheduler.state.records import SchedulerJob
from shoal.scheduler.state.scheduler_state import SchedulerState

_BY_TURN = attrgetter("turn")


class JobCandidates(NamedTuple):
    """The ways in which one job could give up room. It holds for as long as its `terms` do."""

    terms: tuple[int, bool, float]  # the job's count of changes, `lossless`, and its standing
    candidates: list[Candidate]
    spare: list[Candidate]  # those of them that it can do without


CandidatesByLeaf = dict[LeafKey, dict[SchedulerJob, JobCandidates]]


def usage_of(
    state: SchedulerState, partition: NodePartition, queue_state: QueueState
) -> QueueSnapshot:
    if queue_state is partition.root:
        children = [usage_of(state, partition, child) for child in queue_state.children]
        return QueueSnapshot(queue_state.queue, partition.total, partition.total, children=children)
    maximum = (
        partition.total
        if partition.lends and not queue_state.maximum.millicpus
        else queue_state.maximum
    )
    if queue_state.children:
        children = [usage_of(state, partition, child) for child in queue_state.children]
        return QueueSnapshot(queue_state.queue, queue_state.guaranteed, maximum, children=children)
    pending = _pending(state, partition, queue_state, maximum)
    return QueueSnapshot(
        queue_state.queue, queue_state.guaranteed, maximum, queue_state.used, pending
    )


def _pending(
    state: SchedulerState, partition: NodePartition, leaf: QueueState, maximum: Resources
) -> Resources:
    """What the leaf's jobs could use, counted until it passes the CPUs of the maximum."""
    all_count = not (leaf.limits_users or state.limits_jobs or partition.nominees)
    if all_count and leaf.wanted.millicpus < maximum.millicpus:
        return leaf.wanted
    pending = NOTHING
    for job in leaf.pending_jobs:
        if pending.millicpus >= maximum.millicpus:
            break
        count = min(job.at_most - sum(job.nomination.values()), leaf.user_headroom(job))
        if count >= job.at_least and not state.full_queue(job):
            pending = pending.plus(job.request.resources, count)
    return pending


class CandidateCache:
    """The ways in which each job could give up room, worked out when they are first needed.

    Few jobs change from one round to the next, so it reuses and updates the `earlier` offers.
    """

    def __init__(
        self, state: SchedulerState, going: Container[int], now: float, earlier: CandidatesByLeaf
    ) -> None:
        self.ripe_at = math.inf  # when a worker that was too young to take is old enough
        self._state, self._going, self._now, self._earlier = state, going, now, earlier
        self._offers: dict[QueueState, dict[SchedulerJob, JobCandidates]] = {}
        self._of_leaves: dict[tuple[QueueState, ...], list[Candidate]] = {}

    def of_leaves(
        self, partition: NodePartition, leaves: tuple[QueueState, ...]
    ) -> list[Candidate]:
        if leaves not in self._of_leaves:
            offers = [offer for leaf in leaves for offer in self.offers(partition, leaf).values()]
            found = [candidate for offer in offers for candidate in offer.candidates]
            self._of_leaves[leaves] = sorted(found, key=_BY_TURN)
        return self._of_leaves[leaves]

    def offers(
        self, partition: NodePartition, leaf: QueueState
    ) -> dict[SchedulerJob, JobCandidates]:
        if leaf in self._offers:
            return self._offers[leaf]
        key, is_fair = (leaf.queue.path, partition.label), leaf.queue.ordering == "fair"
        # Under a minimum run time, time alone changes an offer.
        earlier = {} if self._state.policy.preemption.min_run_time else self._earlier.get(key, {})
        offers = self._offers[leaf] = self._earlier[key] = {}
        for job in leaf.jobs:
            standing = -leaf.share_of(job) if is_fair else job.request.priority
            terms, offer = (job.changes, job.lossless, standing), earlier.get(job)
            if offer is None or offer.terms != terms:
                found = self._of_job(partition, job, standing)
                offer = JobCandidates(terms, found, [c for c in found if c.cost is Cost.SHRINK])
            offers[job] = offer
        return offers

    def _of_job(
        self, partition: NodePartition, job: SchedulerJob, standing: float
    ) -> list[Candidate]:
        request, staying = job.request, self._staying(job)
        here = [slot for slot in staying if slot.leaf[1] == partition.label]
        if not here:
            return []
        spare, borrowed = len(staying) - request.min_workers, partition.lends and not request.label
        seniority = standing, -request.order

        def each(cost: Cost, groups: list[tuple[WorkerSnapshot, ...]]) -> list[Candidate]:
            return [Candidate(request.job, g, cost, seniority, borrowed, spare) for g in groups]

        ripe: list[tuple[WorkerSnapshot, ...]] = [
            (slot,) for slot in here if self._is_ripe(job, slot)
        ]
        if request.mode is Mode.INDEPENDENT:
            return each(Cost.WORKER, ripe)
        is_elastic = request.mode is Mode.ELASTIC
        found = each(Cost.SHRINK, ripe) if is_elastic and spare > 0 else []
        if self._is_ripe(job, staying[-1]):
            elsewhere = [slot for slot in staying if slot.leaf[1] != partition.label]
            cost = Cost.SUSPEND if is_elastic and job.lossless else Cost.JOB
            found += each(cost, [(*here, *elsewhere)])
        return found

    def _staying(self, job: SchedulerJob) -> list[WorkerSnapshot]:
        """Newest first."""
        queue, size = job.request.queue, job.request.resources
        return [
            WorkerSnapshot(serial, (queue, worker.node.spec.label), worker.node.spec.name, size)
            for serial, worker in sorted(job.workers.items(), reverse=True)
            if serial not in self._going
        ]

    def _is_ripe(self, job: SchedulerJob, slot: WorkerSnapshot) -> bool:
        least = self._state.policy.preemption.min_run_time
        if least and (ripe_at := job.workers[slot.serial].allocation.since + least) > self._now:
            self.ripe_at = min(self.ripe_at, ripe_at)
            return False
        return True
