"""What happened in a replay. Times are seconds since the trace's first submission."""

import math
from dataclasses import dataclass

from shoal.lifecycle import Charge, Effects, Job
from shoal.records.jobs import JobState
from shoal.resources import Resources
from shoal.simulate.traces import Reasons


@dataclass(slots=True)
class JobHistory:
    """Of one job that was taken."""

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
    def __init__(self, capacity: Resources) -> None:
        self.capacity = capacity
        self.stories: dict[str, JobHistory] = {}
        self.charges: list[Charge] = []
        self.not_completed = Reasons()

    def submitted(self, job: Job, line: int) -> None:
        self.stories[job.id] = JobHistory(
            job.request.queue, line, job.spec.resources, job.submitted_at
        )

    def preempted(self, job: Job, now: float, lost: float, workers: int) -> int:
        """Workers that leave at one moment count once. Returns the job's count."""
        story = self.stories[job.id]
        story.preemptions += story.preempted_at != now
        story.preempted_at = now
        story.lost_seconds += lost * workers / job.spec.max_workers
        story.lost_worker_seconds += lost * workers
        return story.preemptions

    def record(self, effects: Effects, now: float) -> None:
        self.charges += effects.charges
        for job in effects.jobs.values():
            story = self.stories[job.id]
            if story.started is None and job.workers:
                story.started = now
            if job.state.is_final:
                story.ended, story.is_complete = now, job.state is JobState.SUCCEEDED
                if not story.is_complete:
                    self.not_completed.add(job.reason, story.line)
