"""shoal's own CSV: what people write by hand, and what `shoal export` writes."""

import csv
from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from typing import TextIO

from shoal.config.messages import listed, near_miss
from shoal.errors import InvalidArgument
from shoal.protocol.api import JobStatus
from shoal.records.jobs import Mode
from shoal.resources import Resources
from shoal.simulate.traces import cells
from shoal.simulate.traces.cells import cell
from shoal.simulate.traces.model import Row, TableFormat, TraceJob, Unusable

VERSION = 1
COLUMNS = [
    *("id", "name", "user", "queue", "state", "submit", "duration", "mode", "workers"),
    *("min_workers", "cpus", "memory", "gpus", "node_label", "priority", "time_limit", "version"),
]
SYNONYMS = {
    **dict.fromkeys(["submittime", "submissiontime", "submitted", "submittedat"], "submit"),
    "runtime": "duration",
    "cpu": "cpus",
    "gpu": "gpus",
    "mem": "memory",
    "label": "nodelabel",
}
# A spreadsheet takes a cell that starts so for a formula, unless it has a ' in front.
_FORMULA_STARTS = ("=", "+", "-", "@", "'")


def write_history(jobs: Iterable[JobStatus], file: TextIO) -> None:
    writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
    writer.writeheader()
    for job in jobs:
        texts = {"name": job.name, "user": job.user, "queue": job.queue}
        duration = _run_time(job)
        writer.writerow(
            {column: _as_text(text) for column, text in texts.items()}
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
            }
        )


def _run_time(job: JobStatus) -> float | None:
    """A gang's earlier runs were lost work. Other jobs' workers add up."""
    if job.mode is not Mode.GANG:
        return job.worker_seconds / job.max_workers if job.workers else None
    return job.finished_at - job.started_at if job.started_at and job.finished_at else None


def _as_text(text: str) -> str:
    printable = "".join(letter if letter.isprintable() else " " for letter in text).strip()
    return f"'{printable}" if printable.startswith(_FORMULA_STARTS) else printable


def _check(columns: Collection[str]) -> list[str]:
    known = {column.replace("_", ""): column for column in COLUMNS}
    unknown = [column for column in columns if column and column not in known]
    for column in unknown:
        if meant := near_miss(column, known.keys() - set(columns) - {"id", "name", "state"}, 0.7):
            raise InvalidArgument(f"no column is called {column}. Did you mean {known[meant]}?")
    return [f"These columns are not used: {listed(unknown)}."] if unknown else []


def _read(row: Row) -> TraceJob:
    if (version := cell(row, "version", cells.count, VERSION)) > VERSION:
        raise InvalidArgument(f"it has version {version}, and this shoal reads {VERSION}. Upgrade.")
    workers = cell(row, "workers", cells.count, 1)
    fewest = cell(row, "min_workers", cells.count, 0)
    queue = row.get("queue", "").removeprefix("'")
    return TraceJob(
        submit=cell(row, "submit", cells.moment),
        duration=cell(row, "duration", cells.seconds),
        workers=workers,
        min_workers=fewest or None,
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
        time_limit=cell(row, "time_limit", cells.seconds, 0.0) or None,
    )


def _mode(text: str) -> Mode:
    try:
        return Mode(text.lower())
    except ValueError:
        raise Unusable(f"is not one of {', '.join(Mode)}") from None


FORMAT = TableFormat("shoal's CSV", {"submit", "duration"}, _read, check=_check)
