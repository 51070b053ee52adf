"""What follows for a job from the state of its workers."""

import math

from shoal.lifecycle import generations, workers
from shoal.lifecycle.effects import Transition
from shoal.lifecycle.state import AfterTeardown, Job, Worker
from shoal.records.jobs import JobState, Mode, WorkerState
from shoal.scheduler import Allocation
from shoal.util.units import format_duration

_MAX_FAILED_MEETINGS = 5


def settle(step: Transition, job: Job) -> float:
    """Take every step that is due, and return the time at which the next one may be."""
    if job.state.is_final:
        return math.inf
    due = [_enforce_time_limit(step, job), _give_way_if_short(step, job)]
    due.append(_fail_if_unreachable(step, job))
    if not job.has_live_workers():
        _after_last_worker(step, job)
        if job.state.is_final:
            return math.inf
    if job.teardown is None:
        due.append(_launch_pending(step, job))
    due.append(generations.regroup(step, job))
    _tell_scheduler(step, job)
    return min(due)


def grant(step: Transition, job: Job, allocations: list[Allocation]) -> None:
    late = bool(job.holding)
    slots = _last_slots(job) or []
    step.meters.change(step.now, job.request, len(allocations))
    for index, allocation in enumerate(allocations):
        workers.place(step, job, allocation, slots[index] if slots else None, late)
    if job.state is JobState.QUEUED:
        job.state, job.started_at, job.reason = JobState.RUNNING, step.now, ""


def _tell_scheduler(step: Transition, job: Job) -> None:
    scheduler, teardown = step.scheduler, job.teardown
    scheduler.ask(job.id, *_demand(job))
    scheduler.set_deadline(job.id, job.deadline)
    scheduler.set_lossless(job.id, job.group.is_open)
    if teardown is not None and teardown.then is AfterTeardown.RESTART:
        return  # it keeps its room
    orders = [worker.stopping for worker in job.holding.values() if worker.stopping]
    if not orders and teardown is None:
        return
    last_kill = max((order.kill_at for order in orders), default=step.now)
    for worker in job.holding.values():
        assert worker.allocation is not None
        order = worker.stopping
        # One that is killed for hanging keeps its room too.
        if order and order.outcome is not WorkerState.FAILED and job.spec.mode is not Mode.GANG:
            scheduler.set_leaving(worker.allocation, order.for_job, order.kill_at)
        elif teardown is not None:
            scheduler.set_leaving(worker.allocation, teardown.for_job, last_kill)


def _demand(job: Job) -> tuple[int, int]:
    """The fewest and the most further workers that the job can use."""
    if job.teardown is not None or not (vacancies := job.vacancies):
        return 0, 0
    if job.spec.mode is Mode.INDEPENDENT:
        return 1, vacancies
    if (slots := _last_slots(job)) is not None:
        return 1, len(slots)
    staying = sum([worker.stopping is None for worker in job.holding.values()])
    return min(max(1, job.needed - staying), vacancies), vacancies


def _last_slots(job: Job) -> list[int] | None:
    """If an elastic job's script has run to its end, the vacant slots that must still run it."""
    group = job.group
    if not job.succeeded or group.is_open or job.spec.mode is not Mode.ELASTIC:
        return None
    return sorted(set(job.vacated).intersection(group.leaders) if group.leaders else job.vacated)


def _is_done(job: Job) -> bool:
    is_over = _last_slots(job) == [] and not job.has_live_workers()
    return is_over or job.succeeded == job.spec.max_workers


def _enforce_time_limit(step: Transition, job: Job) -> float:
    limit = job.request.time_limit
    if limit is None or (deadline := job.deadline) is None or job.is_ending or _is_done(job):
        return math.inf
    if step.now < deadline:
        return deadline
    reason = f"it reached its time limit of {format_duration(limit)} (raise --time-limit)"
    _wind_down(step, job, AfterTeardown.FAIL, reason)
    return math.inf


def _wind_down(step: Transition, job: Job, then: AfterTeardown, reason: str) -> None:
    """Stop the job between two rounds, so that it can save the last."""
    order = workers.StopOrder(WorkerState.STOPPED, reason, gently=True)
    workers.tear_down(step, job, then, reason, order)


def _give_way_if_short(step: Transition, job: Job) -> float:
    """Two jobs that each hold part of what they need could otherwise wait for ever."""
    is_short = 0 < len(job.holding) < job.needed and _last_slots(job) is None
    if not is_short or job.teardown or job.spec.mode is not Mode.ELASTIC:
        job.short_since = None
        return math.inf
    if job.short_since is None:
        job.short_since = step.now
    if step.now < job.short_since + step.settings.vacancy_patience:
        return job.short_since + step.settings.vacancy_patience
    reason = f"there was no room for the {job.needed} workers that it needs"
    _wind_down(step, job, AfterTeardown.REQUEUE, reason)
    return math.inf


def _fail_if_unreachable(step: Transition, job: Job) -> float:
    due = generations.break_if_stuck(step, job)
    if job.group.failed_meetings >= _MAX_FAILED_MEETINGS and not job.is_ending:
        troubles = [worker.presence.trouble for worker in job.holding.values()]
        # The longest says most: it names an address, where the others only saw a peer go.
        reason = f"its workers cannot reach each other: {max(troubles, key=len, default='')}"
        workers.tear_down(step, job, AfterTeardown.FAIL, reason)
    return due


def _after_last_worker(step: Transition, job: Job) -> None:
    teardown, job.teardown, job.port = job.teardown, None, None
    then = teardown.then if teardown else None
    reason = teardown.reason if teardown else ""
    if then is AfterTeardown.CANCEL:
        _finish(step, job, JobState.CANCELLED, reason)
    elif then is AfterTeardown.FAIL:
        _finish(step, job, JobState.FAILED, reason)
    elif _is_done(job):
        _finish(step, job, JobState.SUCCEEDED, "")
    elif job.failure is not None and not job.vacancies:
        _finish(step, job, JobState.FAILED, job.reason)
    elif then is not None:
        _run_again(step, job, then, reason)


def _run_again(step: Transition, job: Job, then: AfterTeardown, reason: str) -> None:
    held = list(job.holding.values())
    if job.spec.mode is Mode.GANG:
        job.succeeded = 0
        for worker in held:
            worker.state = WorkerState.STOPPED
    if then is AfterTeardown.RESTART and all(
        step.scheduler.is_usable(worker.node) for worker in held
    ):
        for worker in held:
            workers.make_pending(step, job, worker, late=False)
        return
    workers.release(step, job, *held)
    job.state, job.started_at = JobState.QUEUED, None
    step.record(job, "job_requeued", reason)


def _finish(step: Transition, job: Job, state: JobState, reason: str) -> None:
    workers.release(step, job, *job.holding.values())
    step.scheduler.remove_job(job.id)
    job.state, job.finished_at, job.reason = state, step.now, reason
    step.record(job, f"job_{state}", reason)


def _launch_pending(step: Transition, job: Job) -> float:
    if not (pending := job.pending()):
        return math.inf
    ready = [
        w for w in pending if w.external_gpus is not None or not step.settings.allocates_externally
    ]
    if job.spec.mode is Mode.GANG:
        return _launch_gang(step, job, ready) if ready and len(ready) == len(pending) else math.inf
    for worker in ready:
        if worker.start_at <= step.now:
            workers.launch(step, job, worker)
    return min([w.start_at for w in ready if w.start_at > step.now], default=math.inf)


def _launch_gang(step: Transition, job: Job, pending: list[Worker]) -> float:
    """Rank 0 goes first, since its node picks the port that the other ranks are told."""
    if job.workers[0].state is WorkerState.PENDING:
        start_at = max(worker.start_at for worker in pending)
        if start_at > step.now:
            return start_at
        workers.launch(step, job, job.workers[0])
    elif job.port is not None:
        for worker in pending:
            workers.launch(step, job, worker)
    return math.inf
