"""Eviction of workers through no fault of their job: by preemption, or by draining a node."""

from collections.abc import Collection, Iterable

from shoal.lifecycle import workers
from shoal.lifecycle.effects import Transition
from shoal.lifecycle.state import AfterTeardown, Job, Worker
from shoal.records.batch import Cause
from shoal.records.jobs import Mode, WorkerState
from shoal.scheduler import Victim


def preempt(transition: Transition, job: Job, victims: list[Victim]) -> None:
    """Evict the workers of one job that the scheduler has chosen as victims."""
    holders = {w.allocation.serial: w for w in job.holding.values() if w.allocation}
    by_cause: dict[tuple[str, str, float], list[Worker]] = {}
    for victim in victims:
        cause = victim.for_job, victim.reason, victim.grace
        by_cause.setdefault(cause, []).append(holders[victim.allocation.serial])
    for (for_job, reason, grace), evicted in by_cause.items():
        evict(transition, job, evicted, f"was preempted: {reason}", grace=grace, for_job=for_job)


def drain(
    transition: Transition, placed: Iterable[tuple[Job, Worker]], node: str, *, force: bool = False
) -> None:
    """Evict those of a draining node's workers that lose nothing by it, or with `force` all."""
    evicted: dict[str, tuple[Job, list[Worker]]] = {}
    for job, worker in placed:
        if force or job.spec.mode is Mode.ELASTIC or job.is_heeded_by(worker):
            evicted.setdefault(job.id, (job, []))[1].append(worker)
    for job, its_workers in evicted.values():
        evict(transition, job, its_workers, f"had to leave node {node}, which is being drained")


def evict(
    transition: Transition,
    job: Job,
    evicted: Collection[Worker],
    reason: str,
    *,
    grace: float | None = None,
    for_job: str | None = None,
) -> None:
    """Stop these workers, or requeue the whole job if it cannot continue without them.

    This does not count against the job's `max_restarts`.
    """
    if job.is_ending:
        return
    order = workers.StopOrder(
        WorkerState.PREEMPTED,
        reason,
        grace=grace,
        gently=True,
        for_job=for_job,
        notice_signal=job.spec.notice_signal,
    )
    slots = {worker.slot for worker in evicted}
    staying = sum(w.is_staying and w.slot not in slots for w in job.holding.values())
    can_go_on = job.spec.mode is Mode.ELASTIC and staying >= job.needed
    if can_go_on or job.spec.mode is Mode.INDEPENDENT:
        for worker in evicted:
            workers.stop(transition, job, worker, order)
        if not job.holding and job.teardown is None:
            workers.tear_down(
                transition, job, AfterTeardown.REQUEUE, f"it {reason}", cause=Cause.PREEMPTED
            )
    else:
        workers.tear_down(
            transition, job, AfterTeardown.REQUEUE, f"it {reason}", order, cause=Cause.PREEMPTED
        )
