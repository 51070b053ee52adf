"""`squeue`: the jobs that wait or run, or their steps."""

import time
from contextlib import suppress

from shoal.compat.slurm.listing import columns, jobs, states
from shoal.compat.slurm.listing.jobs import JobRow, Listing
from shoal.compat.slurm.listing.options import read_options, refuse_words, repeat
from shoal.compat.slurm.listing.queue_fields import JOB_FIELDS, STEP_FIELDS
from shoal.compat.slurm.listing.steps import Steps, is_named
from shoal.compat.slurm.messages import UsageError
from shoal.compat.slurm.syntax import ids
from shoal.compat.slurm.syntax.getopt import Parsed
from shoal.errors import NotFound
from shoal.protocol.search import Search
from shoal.records.scheduling import Why

_USAGE = """
Usage: squeue [OPTIONS]
  -j, --jobs=IDS           only these jobs, arrays or elements
  -u, --user=USERS, --me   only these users' jobs, or your own
  -t, --states=STATES      by default PD,R,CG; `all` adds jobs that ended in the last 5 minutes
  -n, --name=NAMES         also -p, --partition; -A, --account; -q, --qos; -w, --nodelist
  -o, --format=FORMAT      fields by letter, as in "%.18i %j %T"
  -O, --Format=FIELDS      fields by name, as in JobID:12,Name,State
  -S, --sort=LETTERS       as in -S P,-M
  -h, --noheader           leave out the header
  -l, --long               show whole states and time limits
  -r, --array              one line for each element of an array
  -s, --steps[=IDS]        show steps instead of jobs
      --start              show when waiting jobs are expected to start
  -i, --iterate=SECONDS    repeat the report
"""
_FLAGS = """
A,account|accounts= a,all r,array array-unique o,format= O,Format= hide i,iterate= j,jobs|job=?
L,licenses|license= l,long me n,name= noconvert w,nodelist|nodes|node= h,noheader only-job-state
p,partition|partitions= P,priority q,qos= R,reservation= sibling S,sort= start t,states|state=
s,steps=? u,user|users=
"""
_VARIABLES = {
    "SQUEUE_ACCOUNT": "account",
    "SQUEUE_ARRAY": "array",
    "SQUEUE_FORMAT2": "Format",
    "SQUEUE_FORMAT": "format",
    "SQUEUE_NAMES": "name",
    "SQUEUE_PARTITION": "partition",
    "SQUEUE_QOS": "qos",
    "SQUEUE_SORT": "sort",
    "SQUEUE_STATES": "states",
    "SQUEUE_USERS": "user",
}
_DEFAULT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_LONG = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"
_START = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R"
_STEPS = "%.15i %.8j %.9P %.8u %.9M %N"
_MAX_ESTIMATES = 50  # each is a forecast by the controller


def main(argv: list[str]) -> int:
    if (options := read_options(argv, _FLAGS, _USAGE, _VARIABLES)) is None:
        return 0
    # The values of -j and -s are optional, so `-j 12` leaves the ids as a plain word.
    has_ids = options.has("jobs") or options.has("steps")
    refuse_words(options.words[has_ids:])
    named = ids.references(
        ",".join([*options.every("jobs"), *options.every("steps"), *options.words])
    )
    for _ in repeat(options):
        _report(Listing(), options, named)
    return 0


def _report(listing: Listing, options: Parsed, named: list[ids.Reference]) -> None:
    rows = _find(listing, options, named)
    if options.has("steps"):
        steps = Steps(listing, rows)
        running = [s for row in rows for s in steps.of(row) if s.finished_at is None]
        running = [step for step in running if is_named(step.job, step.number, named)]
        columns.sort_rows(running, options.last("sort") or "P,i", STEP_FIELDS)
        form = columns.chosen_format(options, _STEPS, STEP_FIELDS, ["steps"])
        columns.print_table(running, form, options)
        return
    is_unfolded = options.has("array") or options.has("array-unique")
    rows = jobs.unfolded(rows) if is_unfolded else jobs.folded(rows, {each.job for each in named})
    default, order = _LONG if options.has("long") else _DEFAULT, "P,t,-p"
    if options.has("start"):
        default, order = _START, "S"
    shown = columns.chosen_format(options, default, JOB_FIELDS, ["long", "start"])
    if any(column.field.letter == "S" for column in shown):
        _estimate_starts(listing, rows)
    columns.sort_rows(rows, options.last("sort") or order, JOB_FIELDS)
    columns.print_table(rows, shown, options)


def _find(listing: Listing, options: Parsed, named: list[ids.Reference]) -> list[JobRow]:
    wanted = states.parse_states(",".join(options.every("states")))
    wanted = wanted or ({"PENDING"} if options.has("start") else set(states.UNFINISHED))
    recently = time.time() - states.MIN_JOB_AGE
    ended_after = None if wanted <= states.UNFINISHED else recently
    rows = listing.rows(jobs.search_for(options, named, ended_after, mine=options.has("me")))
    if len(named) == 1 and not rows:
        job = named[0].job.partition("_")[0]
        if not listing.rows(Search(jobs=[job], ended_after=recently)):
            raise UsageError(
                f"Invalid job id specified: {job}. `sacct -j` shows jobs that ended earlier."
            )
    return jobs.select(listing, [row for row in rows if row.state in wanted], options)


def _estimate_starts(listing: Listing, rows: list[JobRow]) -> None:
    in_line = [row for row in rows if row.reason in ("Resources", "Priority")]
    for row in sorted(in_line, key=lambda row: -row.status.priority)[:_MAX_ESTIMATES]:
        with suppress(NotFound):
            why = listing.connection.call("GET", f"/jobs/{row.status.id}/why", Why)
            row.estimated_start = why.estimated_start
