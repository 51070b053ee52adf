"""The unfinished jobs, and the search for the worker that an event is about."""

from collections.abc import Iterator

from shoal.lifecycle.effects import Transition
from shoal.lifecycle.state import Job, LastStart, Worker
from shoal.records.jobs import WorkerId


class JobTable:
    """The jobs that have not ended, and the transition in which they change."""

    def __init__(self, transition: Transition) -> None:
        self.jobs: dict[str, Job] = {}
        self.draining: set[str] = set()  # the nodes that are being drained
        self._transition = transition

    def find(self, worker_id: WorkerId) -> tuple[Job, Worker] | None:
        """Return the job and the worker, or None if this attempt of the worker is not running."""
        job = self.jobs.get(worker_id.job)
        worker = job.holding.get(worker_id.slot) if job else None
        if job and worker and worker.has_process and worker.attempt == worker_id.attempt:
            return job, worker
        return None

    def find_given_up(self, worker_id: WorkerId) -> tuple[Job, Worker] | None:
        job = self.jobs.get(worker_id.job)
        worker = job.workers.get(worker_id.slot) if job and not job.is_ending else None
        if not (job and worker and worker.last_start is LastStart.GIVEN_UP):
            return None
        return (job, worker) if worker_id.attempt == worker.starts - 1 else None

    def at(self, now: float) -> Transition:
        self._transition.now = now
        return self._transition

    def workers_on(self, node: str) -> Iterator[tuple[Job, Worker]]:
        for job in self.jobs.values():
            yield from ((job, worker) for worker in job.holding.values() if worker.node == node)
