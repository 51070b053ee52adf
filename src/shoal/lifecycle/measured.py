"""What jobs really use: the totals of their workers' measurements, and their history."""

from collections.abc import Iterable

from msgspec.structs import replace

from shoal.lifecycle import idleness
from shoal.lifecycle.job_table import JobTable
from shoal.lifecycle.state import Job
from shoal.records.jobs import WorkerId
from shoal.records.measured import NO_USE, Use, UsePoint, WorkerReading

MAX_POINTS = 100
_FIRST_POINT_INTERVAL = 5.0
# Measurements are not worth a write each. A crash loses only peaks and points, since nodes send
# running totals.
_STORE_INTERVAL = 60.0
# A job on many nodes is summed about as often as one of them reports.
_REVIEW_INTERVAL = 0.5


class Measurements:
    """The part of a `Cluster` that takes the nodes' measurements of workers."""

    def __init__(self, table: JobTable) -> None:
        self._table = table
        self._unstored: set[WorkerId] = set()
        self._store_at: float | None = None

    def record(self, now: float, readings: Iterable[tuple[WorkerId, WorkerReading]]) -> bool:
        """Record one node's measurements, and return whether there is something to commit."""
        transition, jobs = self._table.at(now), {}
        for worker_id, reading in readings:
            if found := self._table.find(worker_id):
                job, worker = found
                jobs[job.id] = job
                worker.use = worker.use.merged(reading.use)
                job.readings[worker.slot] = reading
                idleness.note(transition, job, worker, reading)
                self._unstored.add(worker_id)
        for job in jobs.values():
            if now >= job.reviewed_at + _REVIEW_INTERVAL:
                job.reviewed_at = now
                _add_to_history(job, now)
                idleness.enforce(transition, job)
        if self._store_at is None or now >= self._store_at:
            for found in filter(None, map(self._table.find, self._unstored)):
                transition.touch(*found)
            self._unstored, self._store_at = set(), now + _STORE_INTERVAL
        return bool(transition.unsettled)


def total_use(job: Job) -> Use:
    """Return what a job's workers have used, in their past attempts and their present ones."""
    return sum((w.use for w in job.holding.values() if w.use is not NO_USE), job.use)


def peak_memory(job: Job, total: Use) -> int:
    """Return the most memory that a job's workers are known to have had at once."""
    return max(job.peak_memory, total.peak_memory)


def present_memory(job: Job) -> int:
    return sum(reading.memory for reading in job.readings.values())


def present_gpu_memory(job: Job) -> int:
    return sum(gpu.memory_bytes or 0 for each in job.readings.values() for gpu in each.gpus)


def _add_to_history(job: Job, now: float) -> None:
    """Add the job's present use to its last point, or begin a new one.

    A full history is halved, so its points are further apart the longer the job has run.
    """
    total, history, memory = total_use(job), job.history, present_memory(job)
    job.peak_memory = max(job.peak_memory, memory)
    point = UsePoint(
        offset=round(now - job.submitted_at, 2),
        cpu_seconds=round(total.cpu_seconds, 2),
        gpu_busy_seconds=round(total.gpu_busy_seconds, 2),
        memory=memory,
        gpu_memory=present_gpu_memory(job),
    )
    interval = _FIRST_POINT_INTERVAL * 2**job.history_halvings
    if len(history) > 1 and history[-1].offset - history[-2].offset < interval:
        point = _joined(history.pop(), point)
    elif len(history) >= MAX_POINTS:
        history[:] = map(_joined, history[::2], history[1::2])
        job.history_halvings += 1
    history.append(point)


def _joined(earlier: UsePoint, later: UsePoint) -> UsePoint:
    return replace(
        later,
        memory=max(earlier.memory, later.memory),
        gpu_memory=max(earlier.gpu_memory, later.gpu_memory),
    )
