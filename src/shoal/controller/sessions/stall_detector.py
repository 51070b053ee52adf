"""Finding the workers that hold up a job's training, from the heartbeats of all its workers."""

from dataclasses import dataclass

from shoal.lifecycle import Job
from shoal.records.jobs import WorkerId
from shoal.records.stalls import Stall

# All durations are counted in heartbeat intervals, so a paused controller blames no worker.
_SILENT_AFTER = 3
_LEAST_PATIENCE = 5
_PATIENCE_IN_ITERATIONS = 3


@dataclass(slots=True)
class _Heard:
    """A worker's last heartbeat: whether it was waiting for others, and how long ago it came."""

    is_waiting: bool
    age: int = 0


class StallDetector:
    """Watches one job, and says which workers hold it up once its iterations stop finishing."""

    def __init__(self, job: Job, now: float) -> None:
        self._heard: dict[WorkerId, _Heard] = {}
        self._position, self._since = _position(job), now
        self._idle = 0  # how long the job has been at that position
        self._pace: float | None = None  # how long its last iteration took

    def record_heartbeat(self, worker: WorkerId, is_waiting: bool) -> None:
        self._heard[worker] = _Heard(is_waiting)

    def check(self, job: Job, now: float) -> Stall | None:
        """Count one more heartbeat interval, and return the job's stall if it has one."""
        self._note_progress(job, now)
        for worker, heard in list(self._heard.items()):
            heard.age += 1
            if heard.age > _SILENT_AFTER:
                del self._heard[worker]
        if self._idle < _LEAST_PATIENCE:
            return None
        workers = _needed_workers(job)
        silent = [worker for worker in workers if worker not in self._heard]
        busy = [w for w in workers if w in self._heard and not self._heard[w].is_waiting]
        anyone_waits = len(silent) + len(busy) < len(workers)
        is_overdue = self._idle >= _PATIENCE_IN_ITERATIONS * (self._pace or 0)
        if is_overdue and (anyone_waits or self._pace is not None):
            holders = silent + busy
        else:
            # Before the first iteration nobody knows how long it should take.
            holders = silent if anyone_waits or (is_overdue and job.group.members) else []
        slots = tuple(sorted(worker.slot for worker in holders))
        return Stall(since=self._since, workers=slots) if slots else None

    def _note_progress(self, job: Job, now: float) -> None:
        self._idle += 1
        if (position := _position(job)) != self._position:
            (call, rounds), (last_call, last_rounds) = position, self._position
            if call == last_call and rounds is not None and last_rounds is not None:
                self._pace = self._idle / max(1, rounds - last_rounds)
            else:
                self._pace = None
            self._position, self._since, self._idle = position, now, 0


def _position(job: Job) -> tuple[int, int | None]:
    """Return the job's current training call, and the iterations of it that are reported."""
    call, progress = job.group.call, job.progress
    return call, progress.rounds if progress and progress.call == call else None


def _needed_workers(job: Job) -> list[WorkerId]:
    """Return the workers that train together, or else those that are expected to join."""
    group = job.group
    if group.members and group.broken < group.generation:
        return [WorkerId(job.id, member.slot, member.attempt) for member in group.members]
    workers = [worker for worker in job.holding.values() if worker.is_staying or worker.admitted]
    # A job that is short of workers waits for the scheduler, and not for any of these.
    return [job.id_of(worker) for worker in workers] if len(workers) >= job.needed else []
