"""The record of what happened in a replay. Times are seconds since the first submission."""

import math
from dataclasses import dataclass

from shoal.lifecycle import Charge, Effects, Job
from shoal.records.arrays import element_id, parse_array
from shoal.records.jobs import JobState
from shoal.resources import Resources
from shoal.simulate.traces import Reasons


@dataclass(slots=True)
class JobHistory:
    """The times, preemptions and lost work of one job that the simulated cluster accepted."""

    queue: str
    line: int
    resources: Resources  # of each worker
    submitted: float
    started: float | None = None  # for the first time
    ended: float | None = None
    is_complete: bool = False
    preemptions: int = 0
    preempted_at: float = -math.inf
    lost_seconds: float = 0.0
    lost_worker_seconds: float = 0.0


class Journal:
    """The record of one replay: job histories, resource usage, and why jobs did not complete."""

    def __init__(self, capacity: Resources) -> None:
        self.capacity = capacity
        self.histories: dict[str, JobHistory] = {}
        self.charges: list[Charge] = []
        self.not_completed = Reasons()

    def submitted(self, job: Job, line: int) -> None:
        """Begin the history of a job, or of each element of an array."""
        ids = [job.id]
        if job.spec.array is not None:
            ids = [element_id(job.id, index) for index in parse_array(job.spec.array).indices]
        for each in ids:
            self.histories[each] = JobHistory(
                job.request.queue, line, job.spec.resources, job.submitted_at
            )

    def preempted(self, job: Job, now: float, lost: float, workers: int) -> int:
        """Record that `workers` workers were preempted, each losing `lost` seconds of work.

        Workers that are preempted at the same moment count as one preemption. Returns the job's
        number of preemptions so far.
        """
        history = self.histories[job.id]
        history.preemptions += history.preempted_at != now
        history.preempted_at = now
        history.lost_seconds += lost * workers / job.spec.max_workers
        history.lost_worker_seconds += lost * workers
        return history.preemptions

    def record(self, effects: Effects, now: float) -> None:
        """Record the resource usage, job starts and job ends in one update of the cluster."""
        self.charges += effects.charges
        for job in effects.jobs.values():
            if job.array is not None:
                continue
            history = self.histories[job.id]
            if history.started is None and job.workers:
                history.started = now
            if job.state.is_final:
                history.ended, history.is_complete = now, job.state is JobState.SUCCEEDED
                if not history.is_complete:
                    self.not_completed.add(job.reason, history.line)
