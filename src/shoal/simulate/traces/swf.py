"""Reading the Standard Workload Format (SWF): 18 numbers per job, where -1 means unknown."""

import math
import re
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from shoal.resources import Resources
from shoal.simulate.traces.cells import cell, count, number
from shoal.simulate.traces.model import Record, Row, Trace, TraceJob, Unusable

NAME = "the Standard Workload Format"
ASSUMPTION = "Each processor that a job was given is one worker."

_FIELDS = 18
_COLUMNS = {
    0: "job number",
    1: "submit time",
    2: "wait time",
    3: "run time",
    4: "processors",
    7: "requested processors",
    8: "requested time",
    9: "requested memory",
    10: "status",
    11: "user",
    14: "queue",
    16: "preceding job",
}
# A job that was checkpointed or swapped out has a line for each part, and may have a summary too.
_PARTS = (2, 3, 4)
_CANCELLED = 5
_PART_OF_JOB = Unusable("it is a part of a job that counts once")


def is_job(line: str) -> bool:
    fields = _fields(line)
    return len(fields) == _FIELDS and all(re.fullmatch(r"[-+\d.,e]+", each) for each in fields)


def rows(lines: Iterable[str]) -> Iterator[tuple[int, Row | Unusable]]:
    for line_number, line in enumerate(lines, 1):
        if not (fields := _fields(line)):
            continue
        if len(fields) != _FIELDS:
            yield line_number, Unusable(f"it does not have {_FIELDS} numbers")
        else:
            known = ((name, fields[at]) for at, name in _COLUMNS.items())
            yield line_number, {name: value for name, value in known if not value.startswith("-")}


def read(row: Row) -> TraceJob:
    status = cell(row, "status", count, 1)
    if status == _CANCELLED and not (
        cell(row, "run time", number, 0.0) and ("wait time" in row or "processors" in row)
    ):
        raise Unusable("it never started")
    # Of a job's parts, only the first has a submit time.
    submit = cell(row, "submit time", number, math.inf if status in _PARTS else None)
    duration = cell(row, "run time", number)
    workers = cell(row, "processors", count, 0) or cell(row, "requested processors", count, 0)
    if not workers:
        raise Unusable("it has no processors")
    return TraceJob(
        submit=submit,
        duration=duration,
        workers=workers,
        resources=Resources.of(1, round(cell(row, "requested memory", number, 0.0) * 1024)),
        user=row.get("user", ""),
        queues=(row["queue"],) if "queue" in row else (),
        time_limit=cell(row, "requested time", number, 0.0) or None,
    )


def add_jobs(trace: Trace, records: Iterable[Record]) -> None:
    """Add each job to `trace` once: by its summary if it has one, and else as its parts' sum."""
    summarized: set[str] = set()
    parts: dict[str, list[tuple[int, TraceJob]]] = {}
    for line, row, outcome in records:
        job_number = row.get("job number", f"at line {line}")
        if isinstance(outcome, TraceJob) and cell(row, "status", count, 1) in _PARTS:
            parts.setdefault(job_number, []).append((line, outcome))
            continue
        trace.add(line, outcome)
        if isinstance(outcome, TraceJob):
            summarized.add(job_number)
            if row.get("preceding job", "0") != "0":
                trace.remark("A job does not wait for the preceding job that the trace names.")
    for job_number, found in parts.items():
        (line, first), *rest = sorted(found, key=lambda part: part[1].submit)
        if job_number in summarized:
            trace.add(line, _PART_OF_JOB)
        elif first.submit == math.inf:
            trace.add(line, Unusable("it has no submit time"))
        else:
            trace.add(line, replace(first, duration=sum(part.duration for _, part in found)))
        for line, _ in rest:
            trace.add(line, _PART_OF_JOB)


def _fields(line: str) -> list[str]:
    text = line.replace('"', "").strip()
    if text.startswith((";", "#")):
        return []
    fields = text.split()
    return fields if len(fields) == _FIELDS else re.findall(r"[^\s,;]+", text)
