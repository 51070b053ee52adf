"""Taking room away from a job that has done nothing wrong: preemption, and draining a node."""

from collections.abc import Collection

from shoal.lifecycle import workers
from shoal.lifecycle.effects import Transition
from shoal.lifecycle.state import AfterTeardown, Job, Worker
from shoal.records.jobs import Mode, WorkerState
from shoal.scheduler import Victim


def preempt(step: Transition, job: Job, victims: list[Victim]) -> None:
    holders = {w.allocation.serial: w for w in job.holding.values() if w.allocation}
    by_cause: dict[tuple[str, str, float], list[Worker]] = {}
    for victim in victims:
        cause = victim.for_job, victim.reason, victim.grace
        by_cause.setdefault(cause, []).append(holders[victim.allocation.serial])
    for (for_job, reason, grace), leavers in by_cause.items():
        displace(step, job, leavers, f"was preempted: {reason}", grace=grace, for_job=for_job)


def displace(
    step: Transition,
    job: Job,
    leavers: Collection[Worker],
    reason: str,
    *,
    grace: float | None = None,
    for_job: str | None = None,
) -> None:
    """Stop these workers, or all if the job cannot go on without them. No restart is spent."""
    if job.is_ending:
        return
    order = workers.StopOrder(
        WorkerState.PREEMPTED, reason, grace=grace, gently=True, for_job=for_job
    )
    slots = {worker.slot for worker in leavers}
    staying = sum(w.is_staying and w.slot not in slots for w in job.holding.values())
    can_go_on = job.spec.mode is Mode.ELASTIC and staying >= job.needed
    if can_go_on or job.spec.mode is Mode.INDEPENDENT:
        for worker in leavers:
            workers.stop(step, job, worker, order)
        if not job.holding and job.teardown is None:
            workers.tear_down(step, job, AfterTeardown.REQUEUE, f"it {reason}")
    else:
        workers.tear_down(step, job, AfterTeardown.REQUEUE, f"it {reason}", order)
