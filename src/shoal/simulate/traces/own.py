"""shoal's own CSV trace format, which people write by hand and `shoal export` writes."""

import csv
import re
from codecs import StreamWriter
from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from typing import TextIO

from shoal.config.error_messages import listed, near_miss
from shoal.display.escaping import spreadsheet_text
from shoal.errors import InvalidArgument
from shoal.protocol.api import JobStatus
from shoal.records.arrays import parse_array
from shoal.records.jobs import Mode
from shoal.resources import Resources
from shoal.simulate.traces import cells, times
from shoal.simulate.traces.cells import cell
from shoal.simulate.traces.model import Row, TableFormat, TraceJob, Unusable

VERSION = 1
COLUMNS = [
    *("id", "name", "user", "queue", "state", "submit", "duration", "mode", "workers"),
    *("min_workers", "cpus", "memory", "gpus", "node_label", "priority", "time_limit", "version"),
    *("nodes", "array", "hold"),
]
_OTHER_NAMES = {
    "submit": "submittime submissiontime submitted submittedat arrival arrivaltime",
    "duration": "runtime",
    "cpus": "cpu cores cpusperworker",
    "gpus": "gpu gpusperworker",
    "memory": "mem ram",
    "nodelabel": "label",
    "user": "owner username",
}
SYNONYMS = {other: name for name, others in _OTHER_NAMES.items() for other in others.split()}
# An unknown column with such a name is an error: ignoring it would silently change the workload.
_SIGNIFICANT_COLUMN = re.compile("gpu|cpu|core|node|mem|worker|proc|task|prio|partition")


def write_history(jobs: Iterable[JobStatus], file: TextIO | StreamWriter) -> None:
    writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
    writer.writeheader()
    for job in jobs:
        texts = {"name": job.name, "user": job.user, "queue": job.queue}
        duration = _run_time(job)
        writer.writerow(
            {column: spreadsheet_text(text) for column, text in texts.items()}
            | {
                "id": job.id,
                "state": job.state,
                "submit": datetime.fromtimestamp(job.submitted_at, UTC).isoformat(),
                "duration": "" if duration is None else f"{duration:.4f}",
                "mode": job.mode,
                "workers": job.max_workers,
                "min_workers": job.min_workers,
                "cpus": job.per_worker.cpus,
                "memory": f"{job.per_worker.memory}B",
                "gpus": job.per_worker.gpus,
                "node_label": job.node_label,
                "priority": job.priority,
                "time_limit": job.time_limit,
                "version": VERSION,
                "nodes": job.nodes,
            }
        )


def _run_time(job: JobStatus) -> float | None:
    """Return a job's run time in seconds on all its workers, or None if it never ran.

    A finished gang counts only its last attempt, since earlier attempts were lost work. For other
    jobs, the workers' total time is divided by the maximum number of workers.
    """
    if job.mode is Mode.GANG and job.started_at and job.finished_at:
        return job.finished_at - job.started_at
    return job.worker_seconds / job.max_workers if job.workers else None


def _check(columns: Collection[str]) -> list[str]:
    known = {column.replace("_", ""): column for column in COLUMNS}
    unknown = [column for column in columns if column and column not in known]
    for column in unknown:
        if meant := near_miss(column, known.keys() - set(columns) - {"id", "name", "state"}, 0.7):
            raise InvalidArgument(f"no column is called {column}. Did you mean {known[meant]}?")
        if _SIGNIFICANT_COLUMN.search(column):
            raise InvalidArgument(
                f"the column {column} would not be used. Remove it, or rename it to workers, "
                "nodes, queue, priority or node_label, or for each worker to cpus, gpus or memory."
            )
    return [f"These columns are not used: {listed(unknown)}."] if unknown else []


def _read(row: Row) -> TraceJob:
    if (version := cell(row, "version", cells.count, VERSION)) > VERSION:
        raise InvalidArgument(f"it has version {version}, and this shoal reads {VERSION}. Upgrade.")
    nodes = cell(row, "nodes", cells.count, 0)
    workers = cell(row, "workers", cells.count, nodes or 1)
    fewest = cell(row, "min_workers", cells.count, 0)
    queue = row.get("queue", "").removeprefix("'")
    return TraceJob(
        submit=cell(row, "submit", times.timestamp),
        duration=cell(row, "duration", times.seconds),
        workers=workers,
        min_workers=fewest or None,
        nodes=nodes or None,
        mode=cell(row, "mode", _mode, Mode.ELASTIC if 0 < fewest < workers else Mode.GANG),
        resources=Resources.of(
            cell(row, "cpus", cells.amount, 1.0),
            cell(row, "memory", cells.size, 0),
            cell(row, "gpus", cells.count, 0),
        ),
        user=row.get("user", "").removeprefix("'"),
        queues=(queue,) if queue else (),
        node_label=row.get("nodelabel"),
        priority=cell(row, "priority", cells.whole, 0),
        time_limit=cell(row, "time_limit", times.seconds, 0.0) or None,
        array=cell(row, "array", _array, "") or None,
        hold=cell(row, "hold", times.seconds, 0.0),
    )


def _array(text: str) -> str:
    try:
        parse_array(text)
    except InvalidArgument as error:
        raise Unusable(f"is no array: {error}".rstrip(".")) from None
    return text


def _mode(text: str) -> Mode:
    try:
        return Mode(text.lower())
    except ValueError:
        raise Unusable(f"is not one of {', '.join(Mode)}") from None


FORMAT = TableFormat("shoal's CSV", {"submit", "duration"}, _read, check=_check)
