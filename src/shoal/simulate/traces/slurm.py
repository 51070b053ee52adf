"""Reading the output of Slurm's `sacct -P` as a trace. Its columns vary from site to site."""

import math
import re
from collections.abc import Collection

from shoal.errors import InvalidArgument
from shoal.resources import Resources
from shoal.simulate.traces import cells, times
from shoal.simulate.traces.cells import cell
from shoal.simulate.traces.model import Row, TableFormat, TraceJob, Unusable

_COMMAND = "sacct -aXP -S 2026-01-01 -o JobID,User,Account,Partition,State,Submit,Elapsed,Timelimit,AllocTRES"  # noqa: E501
_CPUS = ("alloccpus", "ncpus", "reqcpus")
_NODES = ("allocnodes", "nnodes", "reqnodes")
_GRES = re.compile(r"\bgpu(?::[^:,]+)?:(\d{1,9})\b")
_UNFINISHED = ("PENDING", "RUNNING", "SUSPENDED", "PD", "R", "S")
_NO_TIME = ("unknown", "none", "unlimited", "partition_limit", "invalid")


def _check(columns: Collection[str]) -> list[str]:
    has = set(columns)
    needs = {
        "Submit": "submit" in has,
        "Elapsed": has & {"elapsed", "elapsedraw"} or has >= {"start", "end"},
        "AllocTRES": has & {"alloctres", "reqtres", *_CPUS},
    }
    if missing := [name for name, is_there in needs.items() if not is_there]:
        raise InvalidArgument(f"sacct's output lacks {' and '.join(missing)}. Run: {_COMMAND}")
    return []


def _read(given: Row) -> TraceJob:
    row = {column: value for column, value in given.items() if value.lower() not in _NO_TIME}
    if re.search(r"\.(?!0$)|\.0$", row.get("jobid") or row.get("jobidraw", "")):
        raise Unusable("it is a step of a job, and the job has its own row")
    state = row.get("state", "?").upper().split()[0]
    if state in _UNFINISHED or ("end" in given and "end" not in row):
        raise Unusable("it had not ended")
    duration = _duration(row) if "start" in row or "start" not in given else None
    if duration is None or (not duration and state.startswith("CA")):
        raise Unusable("it never started")
    workers, resources = _size(row)
    limit = cell(row, "timelimit", _span, 0.0) or 60 * cell(row, "timelimitraw", cells.amount, 0.0)
    return TraceJob(
        submit=cell(row, "submit", _date),
        duration=duration,
        workers=workers,
        resources=resources,
        user=row.get("user") or row.get("uid", ""),
        queues=tuple(row[key] for key in ("queue", "account", "partition", "qos") if key in row),
        time_limit=limit or None,
    )


def _duration(row: Row) -> float:
    if "elapsedraw" in row:
        return cell(row, "elapsedraw", cells.amount)
    if "elapsed" in row:
        return cell(row, "elapsed", _span)
    if (duration := cell(row, "end", _date) - cell(row, "start", _date)) < 0:
        raise Unusable("it ended before it started")
    return duration


def _size(row: Row) -> tuple[int, Resources]:
    """Return a Slurm job's number of workers and the resources of each.

    There is one worker per node. If the nodes are not given, there is one per GPU, or else per CPU.
    """
    listed = (row.get("alloctres") or row.get("reqtres", "")).lower()
    tres = {k.strip(): v.strip() for k, _, v in (pair.partition("=") for pair in listed.split(","))}
    cpus = cell(tres, "cpu", cells.count, 0) or _first_count(row, _CPUS)
    if not cpus:
        raise Unusable("it has no CPUs")
    kinds = (cell(tres, key, cells.count) for key in tres if key.startswith("gres/gpu:"))
    nodes = cell(tres, "node", cells.count, 0) or _first_count(row, _NODES)
    gpus = cell(tres, "gres/gpu", cells.count, 0) or sum(kinds) or _gres_gpus(row, nodes or 1)
    memory = cell(tres, "mem", _memory, 0) or _requested_memory(row, cpus, nodes or 1)
    workers = nodes or gpus or cpus
    return workers, Resources.of(cpus / workers, memory // workers, math.ceil(gpus / workers))


def _first_count(row: Row, columns: Collection[str]) -> int:
    return next((cell(row, column, _count) for column in columns if column in row), 0)


def _gres_gpus(row: Row, nodes: int) -> int:
    """Return a job's total GPUs from the GRES columns of older Slurm releases.

    AllocGRES counts the whole job, and ReqGRES counts each node unless it says PER_JOB.
    """
    allocated, asked = (row.get(column, "").lower() for column in ("allocgres", "reqgres"))
    counts = [sum(map(int, _GRES.findall(text))) for text in (allocated, asked)]
    return counts[0] or counts[1] * (1 if "per_job" in asked else nodes)


def _requested_memory(row: Row, cpus: int, nodes: int) -> int:
    """Return a job's total memory in bytes, from sacct's ReqMem column.

    Older Slurm releases add the suffix c (per CPU) or n (per node).
    """
    factor = {"c": cpus, "n": nodes}.get(row.get("reqmem", "")[-1:].lower(), 1)
    return cell(row, "reqmem", lambda text: _memory(text.rstrip("cnCN?")), 0) * factor


def _memory(text: str) -> int:
    return cells.size(f"{text}M" if text[-1:].isdigit() else text)


def _count(text: str) -> int:
    """Parse a count of CPUs or nodes. sacct abbreviates 2048 as 2K."""
    return cells.size(text) if text[-1] in "Kk" else cells.count(text)


def _span(text: str) -> float:
    return times.seconds(f"0:{text}" if text.count(":") == 1 else text)


def _date(text: str) -> float:
    if not times.is_date(text) and cells.number(text) < 1e8:
        raise InvalidArgument(f"{text} is neither a date nor a Unix time. Use sacct's own output.")
    return times.timestamp(text)


_ASSUMPTION = (
    "A job has a worker for each of its nodes, or without those for each GPU or CPU. Each worker's "
    "GPUs are rounded up. Slurm's priorities are not used."
)
FORMATS = [
    TableFormat("Slurm's sacct", {id_column, column}, _read, _ASSUMPTION, _check)
    for id_column in ("jobid", "jobidraw")
    for column in ("elapsed", "elapsedraw", "alloctres", "exitcode", "end", *_CPUS)
]
