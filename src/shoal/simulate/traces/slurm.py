"""Reading the output of Slurm's `sacct -P` as a trace. Its columns vary from site to site."""

import math
import re
from collections.abc import Collection, Iterable
from contextlib import suppress

from shoal.config.error_messages import listed, shown
from shoal.errors import InvalidArgument
from shoal.resources import Resources
from shoal.simulate.traces import cells, times
from shoal.simulate.traces.cells import cell
from shoal.simulate.traces.gres import Gres, parse_gres
from shoal.simulate.traces.model import Record, Row, TableFormat, Trace, TraceJob, Unusable
from shoal.simulate.traces.slurm_runs import NOT_ENDED, Run, add_runs

_COMMAND = "sacct -aXP -S 2026-01-01 -o JobID,User,Account,Partition,State,Submit,Elapsed,Timelimit,AllocTRES"  # noqa: E501
_IDS = ("jobid", "jobidraw")
_CPUS = ("alloccpus", "ncpus", "reqcpus")
_NODES = ("allocnodes", "nnodes", "reqnodes")
_TRES = ("alloctres", "reqtres")
_TRES_ENTRY = re.compile(r"\s*([a-z][\w/:.+@-]*)\s*=\s*([^\s=]*)\s*")
_GRES = ("allocgres", "reqgres")
_PARTS_OF_A_GPU = ("shard", "mps")
_UNFINISHED = ("PENDING", "PD", "RUNNING", "R", "SUSPENDED", "S", "CONFIGURING", "CF", "STOPPED")
# With no run time, a job in one of these states was ended while it waited.
_GIVEN_UP = ("CANCELLED", "CA", "DEADLINE", "DL", "REVOKED", "RV", "BOOT_FAIL", "BF")
_NO_TIME = ("unknown", "none", "unlimited", "partition_limit", "invalid")
_STEP = Unusable("it is a step of a job, and the job has its own row")


def _check(columns: Collection[str]) -> list[str]:
    has = set(columns)
    needs = {
        "Submit": has & {"submit", "eligible"},
        "Elapsed": has & {"elapsed", "elapsedraw"} or has >= {"start", "end"},
        "AllocTRES": has & {*_TRES, *_CPUS},
    }
    if missing := [name for name, is_there in needs.items() if not is_there]:
        raise InvalidArgument(f"sacct's output lacks {' and '.join(missing)}. Run: {_COMMAND}")
    assumed = {
        "Without Submit, a job is submitted when it became eligible.": {"submit"},
        "Without JobID, a step or a requeued run may count as a job.": _IDS,
        "Without AllocTRES or AllocGRES, no job has GPUs.": (*_TRES, *_GRES),
        "Without State or End, an unfinished job counts with its time so far.": {"state", "end"},
    }
    return [remark for remark, wanted in assumed.items() if has.isdisjoint(wanted)]


def _read(given: Row) -> TraceJob:
    row = _known(given)
    if "." in _id(row) or (not _id(row) and row.get("jobname") in ("batch", "extern")):
        raise _STEP.with_traceback(None)
    if _state(row) in _UNFINISHED or ("end" in given and "end" not in row):
        raise NOT_ENDED.with_traceback(None)
    duration = _duration(row) if "start" in row or "start" not in given else None
    if duration is None or (not duration and _was_given_nothing(row)):
        raise Unusable("it never started")
    workers, resources, nodes = _size(row)
    limit = cell(row, "timelimit", _span, 0.0) or 60 * cell(row, "timelimitraw", cells.amount, 0.0)
    return TraceJob(
        submit=_submit(row),
        duration=duration,
        workers=workers,
        resources=resources,
        nodes=nodes if nodes > 1 else None,
        may_pack=nodes > 1,
        user=_user(row),
        queues=tuple(row[key] for key in ("queue", "account", "partition", "qos") if key in row),
        time_limit=limit or None,
    )


def _add_jobs(trace: Trace, records: Iterable[Record]) -> None:
    """Add each job to `trace` once, however many records it has, and remark on what is not used."""
    by_id: dict[tuple[str, str], list[Run]] = {}
    unused: set[str] = set()
    for line, given, outcome in records:
        row = _known(given)
        if isinstance(outcome, TraceJob):
            unused |= _generic_resources(row) - {"gpu", "gpumem", "gpuutil", *_PARTS_OF_A_GPU}
            if "+" in _id(row):
                trace.remark("Each component of a heterogeneous job is a job of its own.")
        if run := _as_run(line, row, outcome):
            by_id.setdefault((row.get("cluster", ""), _id(row)), []).append(run)
        else:
            trace.add(line, outcome)
    for runs in by_id.values():
        add_runs(trace, runs)
    if unused:
        trace.remark(f"These GRES are not replayed: {listed(sorted(unused))}.")


def _as_run(line: int, row: Row, outcome: TraceJob | Unusable) -> Run | None:
    """Return a row as a record of its job, or None if it cannot be told which job's it is."""
    if not _id(row) or outcome is _STEP:
        return None
    with suppress(Unusable, InvalidArgument):
        submit = outcome.submit if isinstance(outcome, TraceJob) else _submit(row)
        end = None
        with suppress(Unusable, InvalidArgument):
            end = cell(row, "end", _date, 0.0) or cell(row, "start", _date) + _duration(row)
        return Run(submit, line, end, _state(row), _user(row), outcome)
    return None


def _known(row: Row) -> Row:
    return {column: value for column, value in row.items() if value.lower() not in _NO_TIME}


def _id(row: Row) -> str:
    return row.get("jobid") or row.get("jobidraw", "")


def _user(row: Row) -> str:
    return row.get("user") or row.get("uid", "")


def _state(row: Row) -> str:
    """Return a job's state without its tail, as in `CANCELLED by 5`, or "" if it is not given."""
    return row.get("state", "").upper().partition(" ")[0].rstrip("+")


def _submit(row: Row) -> float:
    return cell(row, "eligible" if "eligible" in row and "submit" not in row else "submit", _date)


def _was_given_nothing(row: Row) -> bool:
    has_no_node = row.get("nodelist", "").lower() == "none assigned"
    return _state(row) in _GIVEN_UP or has_no_node or row.get("alloccpus") == "0"


def _duration(row: Row) -> float:
    if "elapsedraw" in row:
        return cell(row, "elapsedraw", cells.amount)
    if "elapsed" in row:
        return cell(row, "elapsed", _span)
    if (duration := cell(row, "end", _date) - cell(row, "start", _date)) < 0:
        raise Unusable("it ended before it started")
    return max(0.0, duration - cell(row, "suspended", _span, 0.0))


def _size(row: Row) -> tuple[int, Resources, int]:
    """Return a Slurm job's number of workers, the resources of each, and its nodes or else 0.

    There is one worker per node. If the nodes are not given, there is one per GPU, or else per CPU.
    """
    allocated, asked = (_tres(row, column) for column in _TRES)
    tres = {**asked, **allocated}
    cpus = cell(allocated, "cpu", _count, 0) or _first_count(row, _CPUS)
    if not (cpus := cpus or cell(asked, "cpu", _count, 0)):
        raise Unusable("it has no CPUs")
    nodes = cell(allocated, "node", _count, 0) or _first_count(row, _NODES)
    nodes = nodes or cell(asked, "node", _count, 0)
    gpus = _tres_gpus(allocated) or _tres_gpus(asked) or _gres_gpus(row, nodes or 1)
    if not gpus and not _generic_resources(row).isdisjoint(_PARTS_OF_A_GPU):
        gpus = nodes or 1
    memory = cell(tres, "mem", _memory, 0) or _requested_memory(row, cpus, nodes or 1)
    workers = nodes or gpus or cpus
    each = Resources.of(cpus / workers, memory // workers, math.ceil(gpus / workers))
    return workers, each, nodes


def _first_count(row: Row, columns: Collection[str]) -> int:
    return next(filter(None, (cell(row, column, _count, 0) for column in columns)), 0)


def _tres(row: Row, column: str) -> Row:
    """Parse a list of trackable resources, such as `cpu=8,gres/gpu=1`."""
    tres = {}
    for entry in filter(str.strip, row.get(column, "").lower().split(",")):
        if (found := _TRES_ENTRY.fullmatch(entry)) is None:
            raise Unusable(f"its {column}, {shown(row[column])}, is not like cpu=8,gres/gpu=1")
        if found[2]:
            tres[found[1]] = found[2]
    return tres


def _tres_gpus(tres: Row) -> int:
    kinds = (cell(tres, name, _count) for name in tres if name.startswith("gres/gpu:"))
    return cell(tres, "gres/gpu", _count, 0) or sum(kinds)


def _gres(row: Row, column: str) -> list[Gres]:
    try:
        return list(parse_gres(row[column])) if column in row else []
    except Unusable as fault:
        raise Unusable(f"its {column}, {shown(row[column])}, {fault}") from None


def _gres_gpus(row: Row, nodes: int) -> int:
    """Return a job's total GPUs from the GRES columns of older Slurm releases.

    AllocGRES counts the whole job, and ReqGRES counts each node unless it says otherwise.
    """
    if allocated := sum(each.number for each in _gres(row, "allocgres") if each.name == "gpu"):
        return allocated
    factors = {None: nodes, "node": nodes, "job": 1, "task": cell(row, "ntasks", _count, 0)}
    asked = [each for each in _gres(row, "reqgres") if each.name == "gpu"]
    if not all(factors.get(each.per) for each in asked):
        raise Unusable("its GPUs are given for each task or socket, and AllocGRES is missing")
    return sum(each.number * factors[each.per] for each in asked)


def _generic_resources(row: Row) -> set[str]:
    """Return the names of the GRES that a row lists, in any column."""
    tres = (name for column in _TRES for name in _tres(row, column))
    names = {name[5:].partition(":")[0] for name in tres if name.startswith("gres/")}
    with suppress(Unusable):  # reported by `_gres_gpus`, if the job's size depends on it
        names |= {each.name for column in _GRES for each in _gres(row, column) if each.number}
    return names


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
    "A job has a worker on each of its nodes, or without those for each GPU or CPU. Each worker's "
    "GPUs are rounded up. Slurm's priorities are not used."
)
# A header is sacct's if it has one of these sets of columns.
_SIGNS = [
    *({column} for column in ("elapsedraw", "alloccpus", "reqcpus", *_TRES, *_GRES)),
    *({"elapsed", column} for column in ("submit", "start", "end", "ncpus", "nnodes")),
    *({"ncpus", column} for column in ("start", "end")),
    *(
        {id_column, column}
        for id_column in _IDS
        for column in ("elapsed", "exitcode", "start", "end", "ncpus", "nnodes", "jobname")
    ),
]
FORMATS = [
    TableFormat("Slurm's sacct", columns, _read, _ASSUMPTION, _check, add=_add_jobs)
    for columns in _SIGNS
]
