"""Conversion of records from the controller's clock to the Unix time that users see.

All times of one job are moved by the same offset, so the durations between them stay true. That is
the clock's offset at present or, for a job that has ended, its offset then.
"""

from copy import copy

from msgspec.structs import replace

from shoal.lifecycle import Charge, Job
from shoal.protocol.api import JobStatus
from shoal.records.batch import PastRun
from shoal.records.jobs import Size
from shoal.records.scheduling import Why
from shoal.util import clock


def convert_status(status: JobStatus) -> JobStatus:
    """Return a status in Unix time. That of an ended job already is: see `convert_ended_job`."""
    if status.state.is_final:
        return status
    offset = clock.offset()
    status = replace(status, as_of=clock.unix_now())
    if not offset:
        return status
    stall = status.stall
    return replace(
        status,
        submitted_at=status.submitted_at + offset,
        started_at=_moved(status.started_at, offset),
        first_started_at=_moved(status.first_started_at, offset),
        workers=[
            replace(w, leaving=w.leaving and replace(w.leaving, kill_at=w.leaving.kill_at + offset))
            for w in status.workers
        ],
        workers_over_time=_moved_sizes(status.workers_over_time, offset),
        past_runs=moved_runs(status.past_runs, offset),
        begins_at=_moved(status.begins_at, offset),
        stall=stall and replace(stall, since=stall.since + offset),
    )


def convert_why(why: Why) -> Why:
    return replace(why, estimated_start=_moved(why.estimated_start, clock.offset()))


def convert_ended_job(job: Job, offset: float) -> Job:
    """Return a job that has ended as it is stored for good, in Unix time."""
    if not offset:
        return job
    job = copy(job)
    job.submitted_at += offset
    job.started_at = _moved(job.started_at, offset)
    job.first_started_at = _moved(job.first_started_at, offset)
    job.finished_at = _moved(job.finished_at, offset)
    job.past_runs = moved_runs(job.past_runs, offset)
    stats = job.recovery_stats
    job.recovery_stats = replace(stats, sizes=_moved_sizes(stats.sizes, offset))
    return job


def convert_charge(charge: Charge) -> Charge:
    offset = clock.offset()
    return charge._replace(start=charge.start + offset, end=charge.end + offset)


def _moved(moment: float | None, offset: float) -> float | None:
    return None if moment is None else moment + offset


def moved_runs(runs: tuple[PastRun, ...], offset: float) -> tuple[PastRun, ...]:
    return tuple(
        replace(run, started_at=run.started_at + offset, finished_at=run.finished_at + offset)
        for run in runs
    )


def _moved_sizes(sizes: list[Size], offset: float) -> list[Size]:
    return [replace(size, time=size.time + offset) for size in sizes]
