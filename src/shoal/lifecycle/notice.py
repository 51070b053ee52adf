"""Notice of a stop: the agreement of the callers of `should_stop()`, and `requeue()`.

A gang's workers all agree on one call. In other jobs each worker's processes agree among
themselves. `records/notice.py` describes the exchange.
"""

import math
from collections.abc import Collection, Mapping

from shoal.lifecycle import workers
from shoal.lifecycle.effects import Transition
from shoal.lifecycle.state import AfterTeardown, Job, Worker
from shoal.records.jobs import Mode, WorkerState
from shoal.records.notice import Caller

# The latest report of each caller of a job, by its worker's slot and its pid.
Callers = Mapping[int, Mapping[int, Caller]]

# The decision waits for a silent caller for a third of the grace, and at most this long.
_MAX_PATIENCE = 30.0


def record_caller(transition: Transition, job: Job, worker: Worker, caller: Caller) -> None:
    """Note that a worker heeds the notice, whether it has stopped, and its wish to be requeued."""
    is_unfinished = worker.is_unfinished or caller.was_told or caller.requeues
    if not worker.heeds_notice or is_unfinished != worker.is_unfinished:
        worker.heeds_notice, worker.is_unfinished = True, is_unfinished
        transition.touch(job, worker)
    if caller.requeues and worker.stopping is None:
        _requeue(transition, job, worker)


def _requeue(transition: Transition, job: Job, worker: Worker) -> None:
    """Queue a job again at its own wish. Its other workers may be saving, and get their grace."""
    workers.schedule_restart(transition, worker)
    reason = f"worker {worker.slot} called shoal.requeue()"
    order = workers.StopOrder(WorkerState.STOPPED, reason, gently=True, is_patient=True)
    if job.spec.mode is Mode.INDEPENDENT:
        workers.stop(transition, job, worker, order)
    else:
        job.gives_way = True
        workers.tear_down(transition, job, AfterTeardown.REQUEUE, reason, order)


def is_given(worker: Worker) -> bool:
    """Return whether a worker's callers have notice.

    Those inside `iterate`, `train` or `Run` have none: it saves and leaves between two steps, which
    a `requeue()` inside a step would prevent.
    """
    order = worker.stopping
    return order is not None and order.noticed_at is not None and not worker.admitted


def groups(job: Job) -> list[list[Worker]]:
    """Return the sets of a job's workers that stop at the same call, if they have notice."""
    held = list(job.holding.values())
    every = [held] if job.spec.mode is Mode.GANG else [[worker] for worker in held]
    return [group for group in every if any(is_given(worker) for worker in group)]


def agree(transition: Transition, job: Job, callers: Callers, listening_since: float) -> float:
    """Decide the call at which each group stops, if it can be. Returns when to try again.

    Callers could not report before `listening_since`, when the controller started.
    """
    due = math.inf
    for group in groups(job):
        running = [worker for worker in group if worker.has_process]
        reports = [each for worker in group for each in callers.get(worker.slot, {}).values()]
        promises = [each.promised for each in reports if each.promised is not None]
        if not promises or any(worker.stop_at_call is not None for worker in running):
            continue
        call = max(promises) + 1
        processes = max(each.processes for each in reports)
        if job.spec.is_batch:
            is_complete = _have_promised(reports, max(each.world_size for each in reports))
        else:
            is_complete = all(
                _have_promised(callers.get(worker.slot, {}).values(), processes)
                for worker in running
            )
        if not is_complete:
            if transition.now < (deadline := _deadline(running, listening_since)):
                due = min(due, deadline)
                continue
            call += 1  # in step with the others, a silent caller can be one call ahead of them
        for worker in running:
            worker.stop_at_call = call
            transition.touch(job, worker)
    return due


def _have_promised(callers: Collection[Caller], expected: int) -> bool:
    return len(callers) >= expected and all(each.promised is not None for each in callers)


def _deadline(running: list[Worker], listening_since: float) -> float:
    return min(
        max(order.noticed_at, listening_since)
        + min((order.kill_at - order.noticed_at) / 3, _MAX_PATIENCE)
        for worker in running
        if (order := worker.stopping) and order.noticed_at is not None
    )
