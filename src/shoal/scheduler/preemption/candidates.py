"""Builds the inputs of a preemption round from live state: queue snapshots and candidates."""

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

_BY_SORT_KEY = attrgetter("sort_key")


class JobCandidates(NamedTuple):
    """The sets of one running job's workers that could be preempted.

    They stay valid while `cache_key` is unchanged.
    """

    # The job's change counter, `lossless`, `heeds_notice` and precedence.
    cache_key: tuple[int, bool, bool, float]
    candidates: list[Candidate]
    spare: list[Candidate]  # those that only shrink an elastic job


CandidatesByLeaf = dict[LeafKey, dict[SchedulerJob, JobCandidates]]


def snapshot_of(
    state: SchedulerState, partition: NodePartition, queue_state: QueueState
) -> QueueSnapshot:
    """Return the guarantee, maximum, usage and demand of a queue and of all queues below it."""
    if queue_state is partition.root:
        children = [snapshot_of(state, partition, child) for child in queue_state.children]
        return QueueSnapshot(queue_state.queue, partition.total, partition.total, children=children)
    maximum = (
        partition.total
        if partition.lends and not queue_state.maximum.millicpus
        else queue_state.maximum
    )
    if queue_state.children:
        children = [snapshot_of(state, partition, child) for child in queue_state.children]
        return QueueSnapshot(queue_state.queue, queue_state.guaranteed, maximum, children=children)
    pending = _pending(state, partition, queue_state, maximum)
    return QueueSnapshot(
        queue_state.queue, queue_state.guaranteed, maximum, queue_state.used, pending
    )


def _pending(
    state: SchedulerState, partition: NodePartition, leaf: QueueState, maximum: Resources
) -> Resources:
    """Return the resources that a leaf queue's pending jobs ask for, within user and job limits.

    Counting stops once the sum reaches the CPUs of `maximum`.
    """
    is_unlimited = not (leaf.limits_users or state.limits_jobs or partition.nominees)
    if is_unlimited and leaf.wanted.millicpus < maximum.millicpus:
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
    """The preemption candidates of running jobs, computed on first use in a round.

    Few jobs change between rounds, so the previous rounds' entries in `earlier` are reused and
    updated in place. Workers whose serials are in `leaving` are never candidates.
    """

    def __init__(
        self, state: SchedulerState, leaving: Container[int], now: float, earlier: CandidatesByLeaf
    ) -> None:
        self.eligible_at = math.inf  # when the next worker reaches the minimum run time
        self._state, self._leaving, self._now, self._earlier = state, leaving, now, earlier
        self._by_leaf: dict[QueueState, dict[SchedulerJob, JobCandidates]] = {}
        self._sorted: dict[tuple[QueueState, ...], list[Candidate]] = {}

    def of_leaves(
        self, partition: NodePartition, leaves: tuple[QueueState, ...]
    ) -> list[Candidate]:
        """Return the candidates in these leaf queues, in the order in which to preempt them."""
        if leaves not in self._sorted:
            entries = [entry for leaf in leaves for entry in self.by_job(partition, leaf).values()]
            found = [candidate for entry in entries for candidate in entry.candidates]
            self._sorted[leaves] = sorted(found, key=_BY_SORT_KEY)
        return self._sorted[leaves]

    def by_job(
        self, partition: NodePartition, leaf: QueueState
    ) -> dict[SchedulerJob, JobCandidates]:
        """Return the candidates of each job that runs in a leaf queue."""
        if leaf in self._by_leaf:
            return self._by_leaf[leaf]
        key, is_fair = (leaf.queue.path, partition.label), leaf.queue.ordering == "fair"
        # Under a minimum run time, candidates change with time alone, so none are reused.
        earlier = {} if self._state.policy.preemption.min_run_time else self._earlier.get(key, {})
        entries = self._by_leaf[leaf] = self._earlier[key] = {}
        for job in leaf.jobs:
            precedence = -leaf.share_of(job) if is_fair else job.request.priority
            cache_key = job.changes, job.lossless, job.heeds_notice, precedence
            entry = earlier.get(job)
            if entry is None or entry.cache_key != cache_key:
                found = self._of_job(partition, job, precedence)
                entry = JobCandidates(cache_key, found, [c for c in found if c.cost is Cost.SHRINK])
            entries[job] = entry
        return entries

    def _of_job(
        self, partition: NodePartition, job: SchedulerJob, precedence: float
    ) -> list[Candidate]:
        """Return a job's candidates: single workers where its mode allows, and the whole job."""
        request, staying = job.request, self._staying(job)
        here = [worker for worker in staying if worker.leaf[1] == partition.label]
        if not here:
            return []
        spare, borrowed = len(staying) - request.min_workers, partition.lends and not request.label
        seniority = precedence, -request.order

        def candidates_of(cost: Cost, groups: list[tuple[WorkerSnapshot, ...]]) -> list[Candidate]:
            return [Candidate(request.job, g, cost, seniority, borrowed, spare) for g in groups]

        eligible: list[tuple[WorkerSnapshot, ...]] = [
            (worker,) for worker in here if self._has_run_long_enough(job, worker)
        ]
        if request.mode is Mode.INDEPENDENT:
            return candidates_of(Cost.NOTICE if job.heeds_notice else Cost.WORKER, eligible)
        is_elastic = request.mode is Mode.ELASTIC
        found = candidates_of(Cost.SHRINK, eligible) if is_elastic and spare > 0 else []
        if self._has_run_long_enough(job, staying[-1]):
            elsewhere = [worker for worker in staying if worker.leaf[1] != partition.label]
            cost = Cost.NOTICE if job.heeds_notice else Cost.JOB
            if is_elastic and job.lossless:
                cost = Cost.SUSPEND
            found += candidates_of(cost, [(*here, *elsewhere)])
        return found

    def _staying(self, job: SchedulerJob) -> list[WorkerSnapshot]:
        """Return the job's workers that have not been told to stop, newest first."""
        queue = job.request.queue
        return [
            WorkerSnapshot(serial, (queue, each.node.spec.label), each.node.spec.name, each.size)
            for serial, each in sorted(job.workers.items(), reverse=True)
            if serial not in self._leaving
        ]

    def _has_run_long_enough(self, job: SchedulerJob, worker: WorkerSnapshot) -> bool:
        """Return whether a worker has passed the minimum run time, and if not note when it will."""
        min_run_time = self._state.policy.preemption.min_run_time
        if (
            min_run_time
            and (eligible_at := job.workers[worker.serial].allocation.since + min_run_time)
            > self._now
        ):
            self.eligible_at = min(self.eligible_at, eligible_at)
            return False
        return True
