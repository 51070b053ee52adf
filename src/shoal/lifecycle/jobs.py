"""Job-level transitions: launching workers, time limits, restarts, requeueing and finishing."""

import math

from shoal.lifecycle import generations, signals, workers
from shoal.lifecycle.effects import Transition
from shoal.lifecycle.state import AfterTeardown, Job, Worker
from shoal.records.batch import Cause, PastRun
from shoal.records.jobs import JobState, Mode, OnTimeLimit, WorkerState
from shoal.scheduler import Allocation
from shoal.util.units import format_duration

_MAX_FAILED_SYNCS = 5
_PAST_RUNS_KEPT = 50
# A batch job may ask for its own requeue, and the program that asks must live to hear the answer.
_TERM_DELAY_ON_REQUEUE = 1.0


def settle(transition: Transition, job: Job) -> float:
    """Apply every transition that is due for a job, and return when the next one may be due."""
    if job.state.is_final:
        return math.inf
    due = [signals.send_before_limit(transition, job), _enforce_time_limit(transition, job)]
    due.append(_requeue_if_below_minimum(transition, job))
    due.append(_fail_if_unreachable(transition, job))
    if not job.has_live_workers():
        _after_last_worker(transition, job)
        if job.state.is_final:
            return math.inf
    if job.teardown is None:
        due.append(_launch_pending(transition, job))
    due.append(generations.regroup(transition, job))
    _update_scheduler(transition, job)
    return min(due)


def grant(transition: Transition, job: Job, allocations: list[Allocation]) -> None:
    """Assign the scheduler's new allocations to a job's vacant slots, and mark it as running."""
    late = bool(job.holding)
    slots = _slots_left_to_finish(job) or []
    transition.meters.count(transition.now, job.request, allocations, 1)
    for index, allocation in enumerate(allocations):
        worker = workers.place(transition, job, allocation, slots[index] if slots else None, late)
        if job.start_delay:
            worker.start_at = transition.now + job.start_delay
    if job.state is JobState.QUEUED:
        job.state, job.started_at, job.reason = JobState.RUNNING, transition.now, ""


def _update_scheduler(transition: Transition, job: Job) -> None:
    """Tell the scheduler the job's demand and deadline, and which allocations will be freed."""
    scheduler, teardown = transition.scheduler, job.teardown
    scheduler.ask(job.id, *_demand(job))
    start, length = job.started_at, job.request.longest_run
    scheduler.set_deadline(job.id, None if start is None or length is None else start + length)
    scheduler.set_lossless(job.id, job.group.is_open)
    scheduler.set_heeds_notice(job.id, job.heeds_notice)
    if teardown is not None and teardown.then is AfterTeardown.RESTART:
        return  # it keeps its allocations
    orders = [worker.stopping for worker in job.holding.values() if worker.stopping]
    if not orders and teardown is None:
        return
    last_kill = max((order.kill_at for order in orders), default=transition.now)
    for worker in job.holding.values():
        assert worker.allocation is not None
        order = worker.stopping
        # A worker that is killed for hanging keeps its allocation too.
        if order and order.outcome is not WorkerState.FAILED and job.spec.mode is not Mode.GANG:
            scheduler.set_leaving(worker.allocation, order.for_job, order.kill_at)
        elif teardown is not None:
            scheduler.set_leaving(worker.allocation, teardown.for_job, last_kill)


def _demand(job: Job) -> tuple[int, int]:
    """Return the fewest and the most additional workers that the job can use."""
    if job.teardown is not None or not job.is_eligible or not (vacancies := job.vacancies):
        return 0, 0
    if job.spec.mode is Mode.INDEPENDENT:
        return 1, vacancies
    if (slots := _slots_left_to_finish(job)) is not None:
        return 1, len(slots)
    staying = sum([worker.stopping is None for worker in job.holding.values()])
    return min(max(1, job.needed - staying), vacancies), vacancies


def _slots_left_to_finish(job: Job) -> list[int] | None:
    """Return the vacant slots that must still run an elastic job's script to its end.

    These are the leaders of its training calls or, if it made none, all vacated slots. Returns None
    for other modes, during a call, and until some worker has finished the script.
    """
    group = job.group
    if not job.succeeded or group.is_open or job.spec.mode is not Mode.ELASTIC:
        return None
    return sorted(set(job.vacated).intersection(group.leaders) if group.leaders else job.vacated)


def _is_done(job: Job) -> bool:
    is_over = _slots_left_to_finish(job) == [] and not job.has_live_workers()
    return is_over or job.succeeded == job.spec.max_workers


def _enforce_time_limit(transition: Transition, job: Job) -> float:
    """Stop a job for its time limit, to fail or to be queued again. Returns when that is due."""
    request = job.request
    if request.time_limit is None or job.started_at is None or job.is_ending or _is_done(job):
        return math.inf
    if job.spec.is_batch and job.teardown and job.teardown.then is AfterTeardown.REQUEUE:
        return math.inf  # the run is over, and the next has a fresh limit
    grace = transition.grace_of(job)
    if transition.now < (due := job.started_at + request.time_to_notice(grace)):
        return due
    reason = f"it reached its time limit of {format_duration(request.time_limit)}"
    if request.on_time_limit is OnTimeLimit.FAIL:
        job.timed_out = True
        reason += " (raise --time-limit)"
        if job.heeds_notice and not job.group.is_open and not job.is_resumable:
            reason += ". To go on from its own save, run it again, or add --on-time-limit requeue"
        stop_gracefully(transition, job, AfterTeardown.FAIL, reason, Cause.TIME_LIMIT)
    elif not _is_requeued_by(job, transition.now + grace):
        job.gives_way = True
        stop_gracefully(transition, job, AfterTeardown.REQUEUE, reason, Cause.TIME_LIMIT)
    return math.inf


def _is_requeued_by(job: Job, moment: float) -> bool:
    """Return whether a job is being stopped to be queued again, and is gone by `moment`."""
    if job.teardown is None or job.teardown.then is not AfterTeardown.REQUEUE:
        return False
    return all(w.stopping.kill_at <= moment for w in job.holding.values() if w.stopping)


def _how_to_resume(transition: Transition, job: Job) -> str:
    if transition.settings.keeps_ended_jobs:
        return f"To go on from its last checkpoint, submit it again with --resume {job.id}"
    return (
        "If it has a checkpoint= directory, run it again to go on. Without a cluster no other "
        "checkpoint outlasts the job, so give it one, or add --on-time-limit requeue"
    )


def stop_gracefully(
    transition: Transition, job: Job, then: AfterTeardown, reason: str, cause: Cause | None = None
) -> None:
    """Stop a job between two iterations, so that it can checkpoint the last one."""
    is_asked_for = job.spec.is_batch and then is AfterTeardown.REQUEUE and cause is None
    order = workers.StopOrder(
        WorkerState.STOPPED,
        reason,
        term_in=_TERM_DELAY_ON_REQUEUE if is_asked_for else 0.0,
        gently=True,
        notice_signal=job.spec.notice_signal,
    )
    workers.tear_down(transition, job, then, reason, order, cause=cause)


def _requeue_if_below_minimum(transition: Transition, job: Job) -> float:
    """Requeue an elastic job that has been below its minimum size for too long.

    Two jobs that each hold part of what they need could otherwise wait for ever. Returns when to
    check again.
    """
    is_short = 0 < len(job.holding) < job.needed and _slots_left_to_finish(job) is None
    if not is_short or job.teardown or job.spec.mode is not Mode.ELASTIC:
        job.short_since = None
        return math.inf
    if job.short_since is None:
        job.short_since = transition.now
    if transition.now < job.short_since + transition.settings.vacancy_patience:
        return job.short_since + transition.settings.vacancy_patience
    reason = f"too few resources were free for the {job.needed} workers that it needs"
    stop_gracefully(transition, job, AfterTeardown.REQUEUE, reason)
    return math.inf


def _fail_if_unreachable(transition: Transition, job: Job) -> float:
    due = generations.break_if_stuck(transition, job)
    if job.group.failed_syncs >= _MAX_FAILED_SYNCS and not job.is_ending:
        errors = [worker.presence.trouble for worker in job.holding.values()]
        # The longest says most: it names an address, where the others only saw a peer go.
        reason = f"its workers cannot reach each other: {max(errors, key=len, default='')}"
        workers.tear_down(transition, job, AfterTeardown.FAIL, reason)
    return due


def _after_last_worker(transition: Transition, job: Job) -> None:
    """Finish, restart or requeue a job that has no live worker left."""
    teardown, job.teardown, job.port = job.teardown, None, None
    then = teardown.then if teardown else None
    reason = teardown.reason if teardown else ""
    if then is AfterTeardown.CANCEL:
        _finish(transition, job, JobState.CANCELLED, reason)
    elif then is AfterTeardown.FAIL:
        _finish(transition, job, JobState.FAILED, reason)
    elif then is AfterTeardown.SUCCEED or _is_done(job):
        _finish(transition, job, JobState.SUCCEEDED, "")
    elif job.failure is not None and not job.vacancies:
        _finish(transition, job, JobState.FAILED, job.reason)
    elif then is AfterTeardown.REQUEUE and not job.spec.may_requeue and _has_run(job):
        _finish(transition, job, JobState.FAILED, f"{reason}; it may not be requeued")
    elif then is not None:
        _run_again(transition, job, then, reason)


def _has_run(job: Job) -> bool:
    return any(worker.starts for worker in job.workers.values() if job.runs_command(worker))


def note_requeue(job: Job, finished_at: float) -> None:
    """Add a job's run to its past runs, and clear what belongs to one run."""
    if job.started_at is not None and _has_run(job):
        nodes = dict.fromkeys(worker.node for _, worker in sorted(job.workers.items()))
        run = PastRun(
            started_at=job.started_at, finished_at=finished_at, nodes=tuple(nodes), cause=job.cause
        )
        job.past_runs = (*job.past_runs, run)[-_PAST_RUNS_KEPT:]
        job.requeues += 1
    job.cause, job.exit, job.had_limit_signal = None, None, False


def _run_again(transition: Transition, job: Job, then: AfterTeardown, reason: str) -> None:
    """Restart a stopped job in its allocations if that is wanted and possible, or requeue it."""
    held = list(job.holding.values())
    if job.spec.mode is Mode.GANG:
        job.succeeded = 0
        for worker in held:
            worker.state = WorkerState.STOPPED
    if then is AfterTeardown.RESTART and all(
        transition.scheduler.is_usable(worker.node) for worker in held
    ):
        for worker in held:
            workers.make_pending(transition, job, worker, late=False)
        job.exit = None
        return
    job.end_run(transition.now)
    note_requeue(job, transition.now)
    if job.spec.is_batch:  # a requeue may have overruled its last failure
        for worker in held:
            worker.failures = min(worker.failures, job.spec.max_restarts)
    workers.release(transition, job, *held)
    if job.gives_way:
        job.turn, job.gives_way = transition.scheduler.send_to_back(job.id), False
    job.state, job.started_at, job.last_started_at = JobState.QUEUED, None, job.started_at
    transition.record(job, "job_requeued", reason)


def _finish(transition: Transition, job: Job, state: JobState, reason: str) -> None:
    workers.release(transition, job, *job.holding.values())
    transition.scheduler.remove_job(job.id)
    if job.is_resumable:
        reason = f"{reason}. {_how_to_resume(transition, job)}"
    if job.lost_nodes:
        nodes = " and ".join(f"node {node} is lost" for node in job.lost_nodes)
        warning = f"{nodes}, so its processes there may still be running"
        reason = f"{reason}; {warning}" if reason else warning
    job.end_run(transition.now)
    job.state, job.finished_at, job.reason = state, transition.now, reason
    if state is JobState.SUCCEEDED:
        job.reason, job.cause = "", None
        if job.started_at is None:  # it had finished on a lost node
            job.started_at = job.last_started_at
    transition.record(job, f"job_{state}", reason)


def _launch_pending(transition: Transition, job: Job) -> float:
    """Launch the placed workers that may start, and return when the next one may."""
    if not (pending := job.pending()):
        return math.inf
    ready = [
        w
        for w in pending
        if w.external_gpus is not None or not transition.settings.allocates_externally
    ]
    if job.spec.mode is Mode.GANG:
        launch = _launch_batch if job.spec.is_batch else _launch_gang
        return launch(transition, job, ready) if len(ready) == len(pending) else math.inf
    for worker in ready:
        if worker.start_at <= transition.now:
            workers.launch(transition, job, worker)
    return min([w.start_at for w in ready if w.start_at > transition.now], default=math.inf)


def _launch_batch(transition: Transition, job: Job, pending: list[Worker]) -> float:
    """Launch a batch job's workers, and return when to try again.

    Worker 0 goes last, so that its command can start a step on any of the job's nodes.
    """
    if (start_at := max(worker.start_at for worker in pending)) > transition.now:
        return start_at
    for worker in pending:
        if worker.slot:
            workers.launch(transition, job, worker)
    if all(w.state is WorkerState.RUNNING for w in job.holding.values() if w.slot):
        workers.launch(transition, job, job.workers[0])
    return math.inf


def _launch_gang(transition: Transition, job: Job, pending: list[Worker]) -> float:
    """Launch a gang's workers, and return when to try again.

    Rank 0 goes first, since its node picks the port that the other ranks are told.
    """
    if job.workers[0].state is WorkerState.PENDING:
        start_at = max(worker.start_at for worker in pending)
        if start_at > transition.now:
            return start_at
        for worker in pending:
            worker.last_start = None
            transition.touch(job, worker)
        workers.launch(transition, job, job.workers[0])
    elif job.port is not None:
        for worker in pending:
            workers.launch(transition, job, worker)
    return math.inf
