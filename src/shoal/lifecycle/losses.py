"""Lost nodes: giving up their workers, blaming a job, and keeping work that finished there."""

import heapq

from msgspec.structs import replace

from shoal.lifecycle import generations, workers
from shoal.lifecycle.effects import Transition
from shoal.lifecycle.state import AfterTeardown, Job, LastStart, NodeLosses, Worker
from shoal.records.batch import Cause
from shoal.records.jobs import Exit, Mode, WorkerId, WorkerState

MAX_NODE_LOSSES = 8
# From this many losses on, a node's jobs restart one by one, the last within this many seconds.
_STAGGER_AFTER = 3
_MAX_START_DELAY = 300.0
# A node that lasted this long after its latest worker began was not brought down by that worker.
_INNOCENT_AFTER = 3600.0


def blame(transition: Transition, running: list[tuple[Job, Worker]]) -> Job | None:
    """Count a node's loss against the job that last started a worker there.

    Returns that job if it has lost too many nodes in a row without headway. Jobs that restart
    together cannot be told apart, so after a few losses they restart one by one.
    """
    if not running:
        return None
    suspect, youngest = max(running, key=lambda each: (each[1].start_at, each[0].request.order))
    for job, worker in running:
        if transition.now - worker.start_at > _INNOCENT_AFTER:
            job.node_losses = NodeLosses()
    if (age := transition.now - youngest.start_at) > _INNOCENT_AFTER:
        return None
    headway, earlier = _headway(suspect), suspect.node_losses
    count = 1 if headway > earlier.headway else earlier.count + 1
    suspect.node_losses = NodeLosses(count, max(headway, earlier.headway))
    if count >= MAX_NODE_LOSSES:
        return suspect
    jobs = {job.id: job for job, _ in running}.values()
    if any(job.node_losses.count >= _STAGGER_AFTER for job in jobs):
        for place, job in enumerate(sorted(jobs, key=lambda job: -job.node_losses.count)):
            if job.request.time_limit is None:  # the wait would use it up
                job.start_delay = min(place * (2 * age + 1), _MAX_START_DELAY)
    return None


def fail_for_losses(transition: Transition, job: Job) -> None:
    reason = (
        f"its node was lost {MAX_NODE_LOSSES} times in a row soon after it started there. "
        "It may be filling the node's memory (set --memory) or killing its agent"
    )
    workers.tear_down(transition, job, AfterTeardown.FAIL, reason, cause=Cause.NODE_LOST)


def _headway(job: Job) -> tuple[int, int, int]:
    """Return how far a job has come, in terms that grow with each piece of finished work."""
    progress = job.progress
    rounds = progress.rounds if progress and progress.call == job.group.call else 0
    return job.succeeded, job.group.call, rounds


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
        workers.tear_down(transition, job, AfterTeardown.REQUEUE, reason, cause=Cause.NODE_LOST)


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
