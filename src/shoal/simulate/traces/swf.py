"""Reading the Standard Workload Format (SWF): 18 numbers per job, where -1 means unknown."""

import re
from collections.abc import Iterable, Iterator

from shoal.resources import Resources
from shoal.simulate.traces.cells import cell, count, number
from shoal.simulate.traces.model import Row, TraceJob, Unusable

NAME = "the Standard Workload Format"
ASSUMPTION = "Each processor that a job was given is one worker."

_FIELDS = 18
_COLUMNS = {
    1: "submit time",
    3: "run time",
    4: "processors",
    7: "requested processors",
    8: "requested time",
    9: "requested memory",
    11: "user",
    14: "queue",
}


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
    submit, duration = cell(row, "submit time", number), cell(row, "run time", number)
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


def _fields(line: str) -> list[str]:
    text = line.replace('"', "").strip()
    if text.startswith((";", "#")):
        return []
    fields = text.split()
    return fields if len(fields) == _FIELDS else re.findall(r"[^\s,;]+", text)
