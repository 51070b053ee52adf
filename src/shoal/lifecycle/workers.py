"""What happens to one worker, from being given room to giving it back.

    pending ── starting ── running ── succeeded | failed | lost | preempted | stopped

A worker that may restart after a failure keeps its room and is pending again. So is every worker
of a gang, which holds all its room until its last process is gone.
"""

import heapq

from msgspec import Struct
from msgspec.structs import replace

from shoal.backoff import ExponentialBackoff
from shoal.lifecycle import generations
from shoal.lifecycle.effects import StartWorker, StopWorker, Transition
from shoal.lifecycle.state import AfterTeardown, Job, Stopping, Teardown, Worker
from shoal.records.jobs import Exit, Failure, Mode, WorkerState
from shoal.records.membership import Presence
from shoal.scheduler import Allocation
from shoal.util.units import counted

# When one rank fails, the others often have an error of their own to print, which says more.
_LAST_WORDS = 0.5
# A worker that lived this long was not in a crash loop, and restarts at once.
_HEALTHY_AFTER = 2.0
# A lost node's workers are killed as its agent dies. Replacements keep clear of that moment.
_AFTER_LOSS = 0.25


class StopOrder(Struct, frozen=True):
    """How to stop a worker. `outcome` is what it is recorded as.

    `gently` asks a member of a generation to leave at a round boundary, in place of SIGTERM.
    """

    outcome: WorkerState
    reason: str
    term_in: float = 0.0
    grace: float | None = None
    gently: bool = False
    for_job: str | None = None


def place(step: Transition, job: Job, allocation: Allocation, slot: int | None, late: bool) -> None:
    """Give room to `slot`, or to the lowest slot that wants some."""
    if slot is not None:
        job.vacated.remove(slot)
        heapq.heapify(job.vacated)
    else:
        slot = heapq.heappop(job.vacated) if job.vacated else len(job.workers)
    if slot not in job.workers:
        job.workers[slot] = Worker(slot=slot, state=WorkerState.PENDING, node=allocation.node)
    worker = job.holding[slot] = job.workers[slot]
    worker.allocation, worker.node = allocation, allocation.node
    make_pending(step, job, worker, late)


def make_pending(step: Transition, job: Job, worker: Worker, late: bool) -> None:
    worker.state, worker.pid, worker.late = WorkerState.PENDING, None, late
    step.touch(job, worker)


def launch(step: Transition, job: Job, worker: Worker) -> None:
    worker.state, worker.start_at = WorkerState.STARTING, step.now
    if not worker.starts or worker.node_of(worker.starts) != worker.node:
        worker.moves[worker.starts] = worker.node
    worker.starts += 1
    step.touch(job, worker)
    step.effects.actions.append(StartWorker(worker.node, job.id_of(worker)))


def started(step: Transition, job: Job, worker: Worker, pid: int, port: int | None) -> None:
    worker.state, worker.pid = WorkerState.RUNNING, pid
    job.port = port or job.port
    step.record(job, "worker_started", worker=worker)


def stop(step: Transition, job: Job, worker: Worker, order: StopOrder) -> None:
    """A second order can hasten the first, but not change its outcome."""
    step.touch(job, worker)
    if not worker.has_process:
        if worker.state is WorkerState.PENDING:
            worker.state = order.outcome
            if job.spec.mode is not Mode.GANG:
                release(step, job, worker)
        return
    kill_at = step.now + (step.settings.grace if order.grace is None else order.grace)
    gently = order.gently and worker.admitted
    term_at = kill_at if gently else min(step.now + order.term_in, kill_at)
    stopping = Stopping(order.outcome, order.reason, term_at, kill_at, gently, order.for_job)
    if earlier := worker.stopping:
        term_at, kill_at = min(earlier.term_at, term_at), min(earlier.kill_at, kill_at)
        stopping = replace(earlier, term_at=term_at, kill_at=kill_at)
    if stopping != earlier:
        worker.stopping = stopping
        step.effects.actions.append(stop_action(job, worker, stopping))


def hurry(step: Transition, job: Job, worker: Worker) -> None:
    """A worker that has taken its leave has no more use for its grace."""
    stop(step, job, worker, StopOrder(WorkerState.STOPPED, "", term_in=_LAST_WORDS))


def abandon(step: Transition, job: Job, worker: Worker, reason: str) -> None:
    """It counts as a failure. The rest go on at once, in case it cannot even be killed."""
    generations.depart(job, worker)
    worker.presence = replace(worker.presence, start=None)  # its round has been counted
    stop(step, job, worker, StopOrder(WorkerState.FAILED, reason, grace=0))


def stop_action(job: Job, worker: Worker, order: Stopping) -> StopWorker:
    return StopWorker(worker.node, job.id_of(worker), order.term_at, order.kill_at)


def tear_down(
    step: Transition, job: Job, then: AfterTeardown, reason: str, order: StopOrder | None = None
) -> None:
    """Stop every worker. The first reason to end a job stands, and outranks any to go on."""
    order = order or StopOrder(WorkerState.STOPPED, reason)
    if not job.is_ending and (job.teardown is None or then is not AfterTeardown.RESTART):
        job.teardown = Teardown(then, reason, order.for_job)
    step.touch(job)
    for worker in list(job.holding.values()):
        stop(step, job, worker, order)


def give_up(step: Transition, job: Job, worker: Worker, reason: str, traceback: str) -> None:
    job.failure = Failure(worker=worker.slot, output=traceback)
    stop(step, job, worker, StopOrder(WorkerState.FAILED, reason, term_in=_LAST_WORDS))
    _after_failure(step, job, AfterTeardown.FAIL, f"worker {worker.slot}: {reason}")


def release(step: Transition, job: Job, *leavers: Worker) -> None:
    allocations = []
    for worker in leavers:
        assert worker.allocation is not None
        allocations.append(worker.allocation)
        job.worker_seconds += max(0.0, step.now - worker.allocation.since)
        job.vacate(worker)
        step.touch(job, worker)
    if allocations:
        step.scheduler.release(*allocations)
        step.meters.change(step.now, job.request, -len(allocations))


def ended(step: Transition, job: Job, worker: Worker, ending: Exit) -> None:
    """A worker's process is gone, or its node is."""
    order = worker.stopping
    if ending.lost and order and order.outcome is WorkerState.PREEMPTED:
        order = None  # a dead node may be drained before it is known to be lost
    if ending.code == 0 and generations.is_inside_call(job, worker):
        ending = replace(ending, reason="exited with code 0 in the middle of its training")
    if ending.code == 0 and not ending.signalled and not ending.reason:
        worker.state, reason = WorkerState.SUCCEEDED, ""
        job.succeeded += 1
    elif order is not None:
        worker.state, reason = order.outcome, order.reason
    else:
        worker.state, reason = WorkerState.LOST if ending.lost else WorkerState.FAILED, str(ending)
    step.record(job, f"worker_{worker.state}", reason, worker, ending)
    generations.depart(job, worker)
    worker.stopping, worker.presence = None, Presence()

    if worker.state is WorkerState.FAILED and job.teardown is None:
        _failed(step, job, worker, ending, reason)
    elif worker.state is WorkerState.LOST:
        worker.start_at = step.now + _AFTER_LOSS
        if job.spec.mode is Mode.GANG:
            tear_down(step, job, AfterTeardown.REQUEUE, f"worker {worker.slot} {reason}")
    if job.spec.mode is not Mode.GANG and worker.state is not WorkerState.PENDING:
        release(step, job, worker)
        was_displaced = worker.state in (WorkerState.LOST, WorkerState.PREEMPTED)
        if was_displaced and not job.holding and job.teardown is None:
            job.teardown = Teardown(AfterTeardown.REQUEUE, f"worker {worker.slot} {reason}")


def lose_node(step: Transition, job: Job, node: str, reason: str) -> None:
    victims = [worker for worker in job.holding.values() if worker.node == node]
    was_pending = [worker for worker in victims if worker.state is WorkerState.PENDING]
    # All are marked first, or the loss of one rank would have its neighbours merely stopped.
    for worker in victims:
        if worker.stopping is None:
            stop(step, job, worker, StopOrder(WorkerState.LOST, reason, grace=0))
    for worker in victims:
        if worker.has_process:
            ended(step, job, worker, Exit(lost=True, reason=reason))
    if was_pending and (job.spec.mode is Mode.GANG or not job.holding):
        tear_down(step, job, AfterTeardown.REQUEUE, f"worker {was_pending[0].slot} {reason}")


def _failed(step: Transition, job: Job, worker: Worker, ending: Exit, how: str) -> None:
    limit = job.spec.max_restarts
    worker.failures += 1
    reason = f"worker {worker.slot} {how}"
    if worker.failures <= limit and not ending.never_started:
        _schedule_restart(step, worker)
        if job.spec.mode is Mode.GANG:
            _after_failure(step, job, AfterTeardown.RESTART, reason)
        else:
            make_pending(step, job, worker, late=True)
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
        _after_failure(step, job, AfterTeardown.FAIL, job.reason)


def _after_failure(step: Transition, job: Job, then: AfterTeardown, reason: str) -> None:
    tear_down(step, job, then, reason, StopOrder(WorkerState.STOPPED, reason, term_in=_LAST_WORDS))


def _schedule_restart(step: Transition, worker: Worker) -> None:
    was_quick = step.now - worker.start_at < _HEALTHY_AFTER
    worker.quick_failures = min(worker.quick_failures + 1, 10) if was_quick else 0
    backoff = ExponentialBackoff(initial=0.05, maximum=10.0, multiplier=2.0, jitter=0.0)
    delays = [backoff.next_delay() for _ in range(worker.quick_failures)]
    worker.start_at = step.now + max(delays, default=0.0)
