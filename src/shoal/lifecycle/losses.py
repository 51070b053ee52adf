"""Workers that were given up with a lost node, and what becomes of them if the node returns."""

import heapq

from msgspec.structs import replace

from shoal.lifecycle import generations, workers
from shoal.lifecycle.effects import Transition
from shoal.lifecycle.state import AfterTeardown, Job, LastStart, Worker
from shoal.records.jobs import Exit, Mode, WorkerId, WorkerState


def lose_node(transition: Transition, job: Job, node: str, reason: str) -> None:
    """End a job's workers on a lost node. This does not count against `max_restarts`."""
    victims = [worker for worker in job.holding.values() if worker.node == node]
    was_pending = [worker for worker in victims if worker.state is WorkerState.PENDING]
    # All are marked first, or the loss of one rank would have its neighbours merely stopped.
    for worker in victims:
        if worker.stopping is None:
            order = workers.StopOrder(WorkerState.LOST, reason, grace=0)
            workers.stop(transition, job, worker, order)
    for worker in victims:
        if worker.has_process:
            if node not in job.lost_nodes:
                job.lost_nodes.append(node)
            may_finish = not generations.is_inside_call(job, worker)
            workers.ended(transition, job, worker, Exit(lost=True, reason=reason))
            if may_finish and worker.state is WorkerState.LOST:
                worker.last_start = LastStart.GIVEN_UP
    if was_pending and (job.spec.mode is Mode.GANG or not job.holding):
        reason = f"worker {was_pending[0].slot} {reason}"
        workers.tear_down(transition, job, AfterTeardown.REQUEUE, reason)


def given_up_on(job: Job, node: str) -> list[WorkerId]:
    """Return a job's attempts that were given up on `node`, and that nothing has replaced."""
    return [
        WorkerId(job.id, worker.slot, worker.starts - 1)
        for worker in job.workers.values()
        if worker.last_start is LastStart.GIVEN_UP and worker.node_of(worker.starts - 1) == node
    ]


def accept_late_success(transition: Transition, job: Job, worker: Worker, ending: Exit) -> None:
    """Record that a given-up attempt ran to its end, so that it does not run again.

    A gang runs again unless every rank of that attempt succeeded.
    """
    worker.last_start = LastStart.SUCCEEDED
    as_it_ran = replace(worker, state=WorkerState.SUCCEEDED, node=worker.node_of(worker.starts - 1))
    transition.record(job, "worker_succeeded", "had finished on its lost node", as_it_ran, ending)
    transition.touch(job, worker)
    finished = [worker]
    if job.spec.mode is Mode.GANG:
        finished = list(job.workers.values())
        if any(rank.last_start is not LastStart.SUCCEEDED for rank in finished):
            return
    for each in finished:
        job.succeeded += each.state is not WorkerState.SUCCEEDED
        each.state, each.node = WorkerState.SUCCEEDED, each.node_of(each.starts - 1)
        transition.touch(job, each)
    workers.release(transition, job, *(each for each in finished if each.allocation))
    slots = {each.slot for each in finished}
    job.vacated = [slot for slot in job.vacated if slot not in slots]
    heapq.heapify(job.vacated)
