"""The formats of two published GPU traces: Microsoft's ITP, and Alibaba's of 2023."""

from shoal.resources import Resources
from shoal.simulate.traces.cells import amount, cell, count
from shoal.simulate.traces.model import Row, TableFormat, TraceJob, Unusable
from shoal.simulate.traces.times import seconds, timestamp


def _training_job(row: Row) -> TraceJob:
    if not (gpus := cell(row, "num_gpu", count)):
        raise Unusable("it has no GPU")
    return TraceJob(
        submit=cell(row, "submit", timestamp),
        duration=cell(row, "duration", seconds),
        workers=gpus,
        resources=Resources(millicpus=1, gpus=1),
        user=row.get("user", ""),
        queues=(row["queue"],) if "queue" in row else (),
    )


def _pod(row: Row) -> TraceJob:
    if "scheduledtime" not in row:
        raise Unusable("it never started")
    duration = cell(row, "deletion_time", timestamp) - cell(row, "scheduled_time", timestamp)
    if duration < 0:
        raise Unusable("it ended before it started")
    return TraceJob(
        submit=cell(row, "creation_time", timestamp),
        duration=duration,
        workers=1,
        resources=Resources(
            max(1, cell(row, "cpu_milli", count)),
            round(cell(row, "memory_mib", amount, 0.0) * 2**20),
            cell(row, "num_gpu", count, 0),
        ),
        user=row.get("user", ""),
        queues=tuple(row[column] for column in ("queue", "qos") if column in row),
    )


ITP = TableFormat(
    "Microsoft's ITP",
    {"submit", "duration", "numgpu"},
    _training_job,
    "Each GPU of a job is one worker, which needs no memory and next to no CPU.",
    excluded={
        "workers",
        "minworkers",
        "cpus",
        "memory",
        "gpus",
        "mode",
        "nodelabel",
        "priority",
        "timelimit",
    },
)
ALIBABA = TableFormat(
    "Alibaba's pods",
    {"cpumilli", "creationtime", "deletiontime", "scheduledtime"},
    _pod,
    "A pod is one worker. Part of a GPU counts as a whole one, and any model will do.",
)
