"""Statistics for `shoal status`: iterations repeated after failures, and a job's size over time."""

from shoal.lifecycle.state import Job, Worker
from shoal.records.jobs import Size
from shoal.records.membership import Presence

MAX_SIZES = 50


def count_repeats(job: Job, presence: Presence) -> None:
    """Update the count of repeated iterations from a worker's report.

    A new generation of workers repeats every iteration that was begun after the one that it resumes
    from.
    """
    stats, begun, start = job.recovery_stats, presence.begun, presence.start
    if presence.call != job.group.call:
        return
    if begun is not None and begun.generation >= stats.generation:
        stats.begun = max(stats.begun, begun.rounds)
    if start is not None and start.generation > stats.generation:
        reached = max(stats.begun, stats.finished)
        lost = max(0, reached - start.rounds)
        # Workers that die together are reported one by one, and may break an iteration twice.
        stats.repeated += lost - 1 if lost and reached == stats.retried else lost
        stats.retried = start.rounds + 1 if lost else 0
        stats.generation, stats.finished, stats.begun = start.generation, start.rounds, 0


def record_progress(job: Job, call: int, rounds: int) -> None:
    if call == job.group.call:
        job.recovery_stats.finished = max(job.recovery_stats.finished, rounds)


def depart(job: Job, worker: Worker) -> None:
    """Assume that a worker's death interrupted the next iteration.

    Survivors report which iteration they abandon, but there may be no survivor.
    """
    if worker.presence.start is not None:
        job.recovery_stats.begun = max(job.recovery_stats.begun, job.recovery_stats.finished + 1)


def next_call(job: Job) -> None:
    """Reset the iteration counters for the job's next `iterate` or `train` call."""
    job.recovery_stats.finished = job.recovery_stats.begun = job.recovery_stats.retried = 0


def record_size(job: Job, now: float, workers: int) -> None:
    """Append a change in the number of training workers to the job's bounded history."""
    sizes = job.recovery_stats.sizes
    if workers != (sizes[-1].workers if sizes else 0):
        sizes.append(Size(now, workers))
        del sizes[:-MAX_SIZES]
