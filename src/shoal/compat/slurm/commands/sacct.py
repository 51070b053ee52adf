"""`sacct`: the record of jobs and their steps, ended ones included."""

import math
import re
from datetime import datetime

from msgspec.structs import replace

from shoal.compat.slurm.listing import jobs, states
from shoal.compat.slurm.listing.accounting_fields import Field, fields, state_of
from shoal.compat.slurm.listing.columns import parse_width, print_lines, printable
from shoal.compat.slurm.listing.jobs import JobRow, Listing
from shoal.compat.slurm.listing.moments import parse_moment
from shoal.compat.slurm.listing.options import read_options, refuse_words
from shoal.compat.slurm.listing.steps import StepRow, Steps, is_named
from shoal.compat.slurm.messages import UsageError, quoted
from shoal.compat.slurm.syntax import ids
from shoal.compat.slurm.syntax.getopt import Parsed
from shoal.protocol.api import LATEST_TIME
from shoal.records.jobs import JobState

_USAGE = """
Usage: sacct [OPTIONS]
By default: your jobs since midnight.
  -j, --jobs=IDS           these jobs or steps, whoever's and however old
  -u, --user=USERS         these users' jobs; -a, --allusers for everyone's
  -S, --starttime=TIME     as in 2026-01-31T09:30 or now-2days; also -E, --endtime
  -s, --state=STATES       jobs that were in these states in that period
      --name=NAMES         also -r, --partition; -A, --accounts; -q, --qos; -N, --nodelist
  -o, --format=FIELDS      as in JobID,JobName%30,State; -e, --helpformat lists them
  -b, --brief              JobID, State and ExitCode; -l, --long for many more
  -X, --allocations        leave out steps
  -D, --duplicates         show the earlier runs of requeued jobs too
      --array              one line for each element of an array
  -n, --noheader           leave out the header
  -P, --parsable2          join fields by |, or by --delimiter; -p also ends lines with it
      --units=K|M|G|T|P    the unit of sizes
"""
_FLAGS = """
A,account|accounts= L,allclusters X,allocations a,allusers array b,brief delimiter= D,duplicates
E,endtime= o,format|fields= h,help e,helpformat|help-fields j,jobs= l,long name= noconvert
N,nodelist= n,noheader p,parsable P,parsable2 r,partition= q,qos= S,starttime= s,state= T,truncate
u,user|uid= units= W,wckeys= c,completion
"""
_DEFAULT = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_BRIEF = "JobID,State,ExitCode"
_LONG = (
    "JobID,JobIDRaw,JobName,Partition,MaxVMSize,MaxRSS,AveRSS,AveCPU,NTasks,AllocCPUS,Elapsed,"
    "State,ExitCode,ReqMem,ReqTRES,AllocTRES"
)


def main(argv: list[str]) -> int:
    if (options := read_options(argv, _FLAGS, _USAGE, {"SACCT_FORMAT": "format"})) is None:
        return 0
    refuse_words(options.words)
    if options.has("helpformat"):
        names = [field.name.ljust(20) for field in fields("")]
        print_lines("".join(names[at : at + 4]) for at in range(0, len(names), 4))
        return 0
    chosen = _choose_fields(options)
    named = ids.references(",".join(options.every("jobs")))
    listing = Listing()
    rows = _find(listing, options, named)
    needs_steps = any(field.name == "DerivedExitCode" for field in chosen)
    steps = Steps(listing, rows if needs_steps or not options.has("allocations") else [])
    named_steps = named if any(each.step for each in named) else []
    lines: list[JobRow | StepRow] = []
    for row in rows:
        own = steps.of(row)
        codes = [step.exit_code for step in own if step.number != "batch"]
        row.derived_exit_code = max(codes, key=lambda code: (len(code), code), default="0:0")
        if options.has("allocations") or is_named(row, None, named_steps):
            lines.append(row)
        if not options.has("allocations"):
            lines += [step for step in own if is_named(row, step.number, named_steps)]
    _print(lines, chosen, options)
    return 0


def _choose_fields(options: Parsed) -> list[Field]:
    unit = (options.last("units") or "M" * options.has("noconvert")).upper()
    if unit not in ("", *"KMGTP"):
        raise UsageError(f"--units takes K, M, G, T or P, not {quoted(unit)}.")
    known = fields(unit)
    lists = {"brief": _BRIEF, "long": _LONG}
    asked = [each for each in options.given if each.name in ("format", *lists)]
    asked = [each for each in asked if not each.place] or asked  # flags win over SACCT_FORMAT
    text = ",".join(each.value or lists.get(each.name, "") for each in asked)
    chosen = []
    for word in re.findall(r"[^,\s]+", text) or _DEFAULT.split(","):
        name, _, width = word.lower().partition("%")
        matches = [f for f in known if name and f.name.lower().startswith(name)][:1]
        if not (matches or name == "all") or not re.fullmatch("(?:-?[0-9]+)?", width):
            raise UsageError(f"Invalid field requested: {quoted(word)}. -e lists the fields.")
        size = parse_width(width.lstrip("-") or "0") * (-1 if width.startswith("-") else 1)
        chosen += [f._replace(width=size or f.width) for f in (known if name == "all" else matches)]
    return chosen


def _find(listing: Listing, options: Parsed, named: list[ids.Reference]) -> list[JobRow]:
    wanted = states.parse_states(",".join(options.every("state")))
    now, start_text, end_text = datetime.now(), options.last("starttime"), options.last("endtime")
    start = 0.0 if named and not start_text else parse_moment(start_text or "today", now)
    # "now" has no bound, or a clock behind the controller's would hide a job just submitted.
    end = math.inf if end_text in (None, "now") else parse_moment(end_text or "", now) + 1
    if start > min(end, now.timestamp() if end_text in (None, "now") else end):
        raise UsageError("the start time is after the end time. Give an earlier --starttime.")
    mine = not (named or options.has("allusers") or options.has("user"))
    rows = listing.rows(jobs.search_for(options, named, min(start, LATEST_TIME), mine=mine))
    if options.has("duplicates"):
        rows = [run for row in rows for run in (*_past_runs(row), row)]
    rows = [
        row
        for row in jobs.select(listing, rows, options)
        if row.status.submitted_at < end and (row.status.finished_at or math.inf) >= start
    ]
    if wanted:
        period = (start, end) if start_text or end_text else None
        rows = [row for row in rows if _was_in(row, wanted, period)]
    if options.has("truncate"):
        for row in rows:
            _truncate(row, start, end)
    if options.has("name") and not named:
        # Slurm gives an array's number to its last element, and Snakemake looks for it there.
        for row in {row.array: row for row in rows if row.indices}.values():
            row.has_array_number = not (row.indices[1:] and options.has("array"))
    if options.has("array"):
        return jobs.unfolded(rows)
    return jobs.folded(rows, {each.job for each in named})


def _past_runs(row: JobRow) -> list[JobRow]:
    """Return a row for each run after which a job was queued again."""
    job, found = row.status, []
    for count, run in enumerate(job.past_runs, job.requeues - len(job.past_runs)):
        status = replace(job, started_at=run.started_at, finished_at=run.finished_at)
        status = replace(status, state=JobState.CANCELLED, requeues=count)
        status = replace(status, cause=None, cancelled_by=None, exit_code=None, exit_signal=None)
        status = replace(status, cpu_seconds=0.0, peak_worker_memory_bytes=0)  # the last has all
        found.append(past := JobRow(row.listing, status))
        past.state = states.BY_CAUSE[run.cause] if run.cause else "REQUEUED"
        past.nodes = list(dict.fromkeys(run.nodes))
    return found


def _was_in(row: JobRow, wanted: set[str], period: tuple[float, float] | None) -> bool:
    """Return whether a job had one of these states in a period or, without one, has it now."""
    job, state = row.status, state_of(row)
    if period is None:
        return state in wanted
    start, end = period
    if "PENDING" in wanted and (job.started_at or job.finished_at or math.inf) >= start:
        return True
    if "RUNNING" in wanted and (job.started_at or math.inf) < end:
        return True
    return state in wanted - states.UNFINISHED and (job.finished_at or 0) < end


def _truncate(row: JobRow, start: float, end: float) -> None:
    job = row.status
    if job.started_at is not None:
        finished_at = end - 1 if end < (job.finished_at or job.as_of or 0) else job.finished_at
        row.status = replace(job, started_at=max(job.started_at, start), finished_at=finished_at)


def _print(rows: list[JobRow | StepRow], chosen: list[Field], options: Parsed) -> None:
    table = [
        [printable(str(f.of_job(r) if isinstance(r, JobRow) else f.of_step(r))) for f in chosen]
        for r in rows
    ]
    header = [] if options.has("noheader") else [[field.name for field in chosen]]
    if options.has("parsable") or options.has("parsable2"):
        delimiter = options.last("delimiter") or "|"
        end = "" if options.has("parsable2") else delimiter
        print_lines(delimiter.join(cells) + end for cells in header + table)
        return
    widths = [field.width for field in chosen]
    if header:
        titles = [field.name[: abs(field.width)] for field in chosen]
        header = [titles, ["-" * abs(width) for width in widths]]
    print_lines("".join(map(_fit, cells, widths)) for cells in header + table)


def _fit(value: str, width: int) -> str:
    if len(value) > abs(width):
        value = f"{value[: abs(width) - 1]}+"
    return f"{value.rjust(width) if width > 0 else value.ljust(-width)} "
