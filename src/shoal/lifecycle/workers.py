"""The transitions of one worker, from receiving an allocation to releasing it.

    pending ── starting ── running ── succeeded | failed | lost | preempted | stopped

A worker that may restart after a failure keeps its allocation and is pending again. So is every
worker of a gang, which keeps all its allocations until its last process is gone.
"""

import heapq

from msgspec import Struct
from msgspec.structs import replace

from shoal.backoff import ExponentialBackoff
from shoal.lifecycle import generations
from shoal.lifecycle.effects import StartWorker, StopWorker, Transition
from shoal.lifecycle.state import AfterTeardown, Job, LastStart, Stopping, Teardown, Worker
from shoal.records.batch import Cause
from shoal.records.jobs import Exit, Failure, Mode, WorkerState
from shoal.records.membership import Presence
from shoal.scheduler import Allocation
from shoal.util.units import counted

# When one rank fails, the others often have an error of their own to print, which says more.
_ERROR_OUTPUT_DELAY = 0.5
# A worker that lived this long was not in a crash loop, and restarts at once.
_HEALTHY_AFTER = 2.0
# A lost node's workers are killed as its agent dies. Replacements keep clear of that moment.
_RESTART_DELAY_AFTER_LOSS = 0.25
# A worker that heeds a notice gets SIGTERM for the last tenth of its grace, and at most this long.
_LAST_WARNING = 2.0
# The grace of the steps that a batch job's command leaves behind.
_LEFTOVER_GRACE = 2.0
_CAUSES = {WorkerState.LOST: Cause.NODE_LOST, WorkerState.PREEMPTED: Cause.PREEMPTED}


class StopOrder(Struct, frozen=True):
    """A request to stop a worker. `outcome` is the state that the worker is recorded in.

    `gently` gives notice first. A worker that calls `should_stop()`, or with `is_patient` any
    worker, then gets SIGTERM only near the end of its grace. A training worker is asked to leave
    between two iterations in place of SIGTERM, unless the order `interrupts_training`.
    """

    outcome: WorkerState
    reason: str
    term_in: float = 0.0
    grace: float | None = None
    gently: bool = False
    for_job: str | None = None
    is_patient: bool = False
    interrupts_training: bool = False
    notice_signal: int | None = None  # sent at once, and counts as heeded


def place(
    transition: Transition, job: Job, allocation: Allocation, slot: int | None, late: bool
) -> Worker:
    """Give an allocation to the worker in `slot`, or else in the lowest slot that needs one."""
    if slot is not None:
        job.vacated.remove(slot)
        heapq.heapify(job.vacated)
    else:
        slot = heapq.heappop(job.vacated) if job.vacated else len(job.workers)
    if slot not in job.workers:
        job.workers[slot] = Worker(slot=slot, state=WorkerState.PENDING, node=allocation.node)
    worker = job.holding[slot] = job.workers[slot]
    worker.allocation, worker.node = allocation, allocation.node
    make_pending(transition, job, worker, late)
    return worker


def make_pending(transition: Transition, job: Job, worker: Worker, late: bool) -> None:
    worker.state, worker.pid, worker.late = WorkerState.PENDING, None, late
    transition.touch(job, worker)


def launch(transition: Transition, job: Job, worker: Worker) -> None:
    worker.state, worker.start_at = WorkerState.STARTING, transition.now
    if not worker.starts or worker.node_of(worker.starts) != worker.node:
        worker.moves[worker.starts] = worker.node
    worker.starts += 1
    worker.last_start, job.start_delay = None, 0.0
    transition.touch(job, worker)
    transition.effects.actions.append(StartWorker(worker.node, job.id_of(worker)))


def started(transition: Transition, job: Job, worker: Worker, pid: int, port: int | None) -> None:
    worker.state, worker.pid = WorkerState.RUNNING, pid
    job.port = port or job.port
    transition.record(job, "worker_started", worker=worker)


def stop(transition: Transition, job: Job, worker: Worker, order: StopOrder) -> None:
    """Order a worker to stop. A second order can hasten the first, but not change its outcome."""
    transition.touch(job, worker)
    if not worker.has_process:
        if worker.state is WorkerState.PENDING:
            worker.state = order.outcome
            if job.spec.mode is not Mode.GANG:
                release(transition, job, worker)
        return
    kill_at = transition.now + (transition.grace_of(job) if order.grace is None else order.grace)
    if order.gently and job.spec.is_batch and job.heeds_notice:
        order = replace(order, is_patient=True)
    stopping = _stopping(transition.now, kill_at, worker, order)
    if earlier := worker.stopping:
        term_at, kill_at = min(earlier.term_at, stopping.term_at), min(earlier.kill_at, kill_at)
        stopping = replace(earlier, term_at=term_at, kill_at=kill_at)
    elif order.gently and (worker.heeds_notice or order.notice_signal):
        transition.record(job, "worker_notified", order.reason, worker)
    if stopping != earlier:
        worker.stopping = stopping
        transition.effects.actions.append(stop_action(job, worker, stopping))


def _stopping(now: float, kill_at: float, worker: Worker, order: StopOrder) -> Stopping:
    """Return how a worker is stopped: whether it has notice, and when its SIGTERM is due."""
    heeds = order.gently and (worker.heeds_notice or order.is_patient or bool(order.notice_signal))
    leaves = order.gently and worker.admitted and (heeds or not order.interrupts_training)
    if leaves:
        term_at = kill_at
    elif heeds:
        term_at = kill_at - min((kill_at - now) / 10, _LAST_WARNING)
    else:
        term_at = min(now + order.term_in, kill_at)
    return Stopping(
        order.outcome,
        order.reason,
        term_at,
        kill_at,
        gently=leaves or heeds,
        for_job=order.for_job,
        noticed_at=now if order.gently else None,
        notice_signal=order.notice_signal,
    )


def skip_grace(transition: Transition, job: Job, worker: Worker) -> None:
    """Cut short the grace period of a stopping worker that has already left its training."""
    stop(transition, job, worker, StopOrder(WorkerState.STOPPED, "", term_in=_ERROR_OUTPUT_DELAY))


def abandon(transition: Transition, job: Job, worker: Worker, reason: str) -> None:
    """Kill a worker at once, and count that as its failure.

    Its peers continue without waiting for its death, in case it cannot even be killed.
    """
    generations.depart(job, worker)
    worker.presence = replace(worker.presence, start=None)  # its iteration has been counted
    stop(transition, job, worker, StopOrder(WorkerState.FAILED, reason, grace=0))


def stop_action(job: Job, worker: Worker, order: Stopping) -> StopWorker:
    return StopWorker(
        worker.node, job.id_of(worker), order.term_at, order.kill_at, order.notice_signal
    )


def tear_down(
    transition: Transition,
    job: Job,
    then: AfterTeardown,
    reason: str,
    order: StopOrder | None = None,
    *,
    cause: Cause | None = None,
) -> None:
    """Stop all of a job's workers, and note what is to happen `then`.

    The first decision to fail or cancel the job stands, and overrides a restart or a requeue.
    """
    order = order or StopOrder(WorkerState.STOPPED, reason)
    if not job.is_ending and (job.teardown is None or then is not AfterTeardown.RESTART):
        if job.teardown is None or job.teardown.then is not then:
            job.cause = cause
        job.teardown = Teardown(then, reason, order.for_job)
    transition.touch(job)
    for worker in list(job.holding.values()):
        # What befalls one worker does not cut another's save short.
        may_be_saving = worker.stopping and worker.stopping.gently and not worker.admitted
        if order.gently or not may_be_saving:
            stop(transition, job, worker, order)


def give_up(transition: Transition, job: Job, worker: Worker, reason: str, traceback: str) -> None:
    """Fail a job without a restart, because this worker met an error that would recur."""
    job.failure = Failure(worker=worker.slot, output=traceback)
    stop(
        transition, job, worker, StopOrder(WorkerState.FAILED, reason, term_in=_ERROR_OUTPUT_DELAY)
    )
    _after_failure(transition, job, AfterTeardown.FAIL, f"worker {worker.slot}: {reason}")


def release(transition: Transition, job: Job, *released: Worker) -> None:
    """Return these workers' allocations to the scheduler, and account for their time."""
    allocations = []
    for worker in released:
        assert worker.allocation is not None
        allocations.append(worker.allocation)
        job.worker_seconds += max(0.0, transition.now - worker.allocation.since)
        job.vacate(worker)
        transition.touch(job, worker)
    if allocations:
        transition.scheduler.release(*allocations)
        transition.meters.count(transition.now, job.request, allocations, -1)


def is_success(ending: Exit) -> bool:
    return ending.code == 0 and not ending.signalled and not ending.reason


def ended(transition: Transition, job: Job, worker: Worker, ending: Exit) -> None:
    """Record the end of a worker's process, and restart, requeue or fail as its job requires."""
    order = worker.stopping
    if ending.lost and order and order.outcome is not WorkerState.FAILED:
        order = None  # nothing shows that the order was carried out
    if ending.code == 0 and generations.is_inside_call(job, worker):
        ending = replace(ending, reason="exited with code 0 in the middle of its training")
    if is_success(ending) and not (order and _is_cut_short(transition, job, worker, order)):
        worker.state, reason = WorkerState.SUCCEEDED, ""
        if job.spec.mode is Mode.GANG:
            worker.last_start = LastStart.SUCCEEDED
        job.succeeded += 1
    elif order is not None:
        worker.state, reason = order.outcome, order.reason
    else:
        worker.state, reason = WorkerState.LOST if ending.lost else WorkerState.FAILED, str(ending)
    transition.record(job, f"worker_{worker.state}", reason, worker, ending)
    generations.depart(job, worker)
    job.end_use(worker, ending.use)
    worker.stopping, worker.presence = None, Presence()
    worker.heeds_notice, worker.stop_at_call, worker.is_unfinished = False, None, False

    if job.spec.is_batch and worker.slot == 0:
        _after_batch_command(transition, job, worker, ending)
    if worker.state is WorkerState.FAILED and job.teardown is None:
        _failed(transition, job, worker, ending, reason)
    elif worker.state is WorkerState.LOST:
        worker.start_at = transition.now + _RESTART_DELAY_AFTER_LOSS
        if job.spec.mode is Mode.GANG:
            _after_loss(transition, job, f"worker {worker.slot} {reason}")
    if job.spec.mode is not Mode.GANG and worker.state is not WorkerState.PENDING:
        release(transition, job, worker)
        must_run_again = worker.state not in (WorkerState.SUCCEEDED, WorkerState.FAILED)
        if must_run_again and not job.holding and job.teardown is None:
            job.teardown = Teardown(AfterTeardown.REQUEUE, f"worker {worker.slot} {reason}")
            job.cause = _CAUSES.get(worker.state)


def _is_cut_short(transition: Transition, job: Job, worker: Worker, order: Stopping) -> bool:
    """Return whether a worker that exits 0 after a stop order has left work undone."""
    if not job.spec.is_batch:
        return worker.is_unfinished
    # A requeue that a user asked for stands, whatever the command does next.
    if job.cause not in (Cause.PREEMPTED, Cause.TIME_LIMIT):
        return True
    # A script goes on, and may exit 0, when its steps are stopped on other nodes.
    others_were_stopped = job.spec.max_workers > 1 and transition.now >= order.term_at
    return others_were_stopped or any(
        each.is_unfinished or (each is not worker and not each.has_process)
        for each in job.holding.values()
    )


def _after_batch_command(transition: Transition, job: Job, worker: Worker, ending: Exit) -> None:
    """Note how a batch job's command ended, and stop the workers that hold its other nodes."""
    if not job.spec.is_interactive:
        job.exit = replace(ending, output="", use=None)
    reason = "the job's command ended"
    # Steps keep the grace of a stop that is under way.
    order = StopOrder(WorkerState.STOPPED, reason, grace=None if job.teardown else _LEFTOVER_GRACE)
    if worker.state is WorkerState.SUCCEEDED:
        tear_down(transition, job, AfterTeardown.SUCCEED, reason, order)
    if worker.state is not WorkerState.LOST:
        for other in job.holding.values():
            stop(transition, job, other, order)


def _after_loss(transition: Transition, job: Job, reason: str) -> None:
    """Requeue a gang that has lost a worker."""
    # A script can fail with its step on a dying node before the node is known to be lost.
    is_own_failure = job.teardown and job.teardown.then is AfterTeardown.FAIL and job.cause is None
    if is_own_failure and job.exit and job.failure and job.failure.worker == 0:
        job.teardown, job.failure, job.reason = None, None, ""
    tear_down(transition, job, AfterTeardown.REQUEUE, reason, cause=Cause.NODE_LOST)


def _failed(transition: Transition, job: Job, worker: Worker, ending: Exit, how: str) -> None:
    limit = job.spec.max_restarts
    worker.failures += 1
    reason = f"worker {worker.slot} {how}"
    if worker.failures <= limit and not ending.never_started:
        schedule_restart(transition, worker)
        if job.spec.mode is Mode.GANG:
            _after_failure(transition, job, AfterTeardown.RESTART, reason)
        else:
            make_pending(transition, job, worker, late=True)
        return
    if limit and not ending.never_started:
        reason += (
            f". It has failed {worker.failures} times, and --max-restarts allows "
            f"{counted(limit, 'restart')}"
        )
    if job.failure is None:
        job.reason = reason
        job.failure = Failure(
            worker=worker.slot, exit_code=ending.code, signal=ending.signal, output=ending.output
        )
    # Independent workers do not need each other, so the rest may as well finish.
    if job.spec.mode is not Mode.INDEPENDENT or ending.never_started:
        _after_failure(transition, job, AfterTeardown.FAIL, job.reason)
    if ending.out_of_memory and job.failure.worker == worker.slot:
        job.cause = Cause.MEMORY


def _after_failure(transition: Transition, job: Job, then: AfterTeardown, reason: str) -> None:
    tear_down(
        transition,
        job,
        then,
        reason,
        StopOrder(WorkerState.STOPPED, reason, term_in=_ERROR_OUTPUT_DELAY),
    )


def schedule_restart(transition: Transition, worker: Worker) -> None:
    """Set a worker's next start, with exponential backoff if it keeps ending as it begins."""
    was_quick = transition.now - worker.start_at < _HEALTHY_AFTER
    worker.quick_failures = min(worker.quick_failures + 1, 10) if was_quick else 0
    backoff = ExponentialBackoff(initial=0.05, maximum=10.0, multiplier=2.0, jitter=0.0)
    delays = [backoff.next_delay() for _ in range(worker.quick_failures)]
    worker.start_at = transition.now + max(delays, default=0.0)
