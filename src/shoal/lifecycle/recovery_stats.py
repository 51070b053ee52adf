"""What a job's changes of membership have cost it, for `shoal status`."""

from shoal.lifecycle.state import Job, Worker
from shoal.records.jobs import Size
from shoal.records.membership import Presence

MAX_SIZES = 50


def hear(job: Job, presence: Presence) -> None:
    """A generation repeats the rounds that were begun beyond the one that it starts from."""
    tally, begun, start = job.recovery_stats, presence.begun, presence.start
    if presence.call != job.group.call:
        return
    if begun is not None and begun.generation >= tally.generation:
        tally.begun = max(tally.begun, begun.rounds)
    if start is not None and start.generation > tally.generation:
        reached = max(tally.begun, tally.finished)
        lost = max(0, reached - start.rounds)
        # Workers that go down together are heard of one by one, and may break a round twice.
        tally.repeated += lost - 1 if lost and reached == tally.retried else lost
        tally.retried = start.rounds + 1 if lost else 0
        tally.generation, tally.finished, tally.begun = start.generation, start.rounds, 0


def finished(job: Job, call: int, rounds: int) -> None:
    if call == job.group.call:
        job.recovery_stats.finished = max(job.recovery_stats.finished, rounds)


def depart(job: Job, worker: Worker) -> None:
    """Survivors say which round they abandon. There may be none, so assume the next."""
    if worker.presence.start is not None:
        job.recovery_stats.begun = max(job.recovery_stats.begun, job.recovery_stats.finished + 1)


def next_call(job: Job) -> None:
    job.recovery_stats.finished = job.recovery_stats.begun = job.recovery_stats.retried = 0


def resized(job: Job, now: float, workers: int) -> None:
    sizes = job.recovery_stats.sizes
    if workers != (sizes[-1].workers if sizes else 0):
        sizes.append(Size(now, workers))
        del sizes[:-MAX_SIZES]
