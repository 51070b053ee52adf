"""The commands of `scontrol` that change something: hold, release, requeue and update."""

import signal
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from shoal.compat.slurm.listing.jobs import JobRow, Listing
from shoal.compat.slurm.messages import UsageError
from shoal.compat.slurm.syntax import ids
from shoal.display.escaping import escape_controls
from shoal.errors import Forbidden, InvalidArgument, JobRejected, NotFound
from shoal.protocol.control import Named
from shoal.protocol.search import Search
from shoal.records.arrays import base_id, index_of
from shoal.records.jobs import JobState

Action = Callable[[Listing, str, list[JobRow]], None]  # on one job, with its rows


def run(verb: str, words: list[str]) -> int:
    """Carry out a command for each job that it names, and return 1 if any refused."""
    if verb == "update":
        from shoal.compat.slurm.commands import scontrol_update

        return scontrol_update.run(words)
    listing, named = Listing(), []
    if verb.startswith("requeue"):
        # A job's own task may be asking, and it takes any exit but 0 for a refusal.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        is_special = any(word.lower() in ("state=specialexit", "state=se") for word in words)
        words = [w for w in words if w.lower() != "incomplete" and w.lower()[:6] != "state="]
        action: Action = partial(_requeue, hold=verb == "requeuehold" or is_special)
    else:
        action = partial(_set_held, path="/jobs/release" if verb == "release" else "/jobs/hold")
    for word in words:
        key, has_key, value = word.partition("=")
        if has_key and key.lower() in ("name", "jobname"):
            named += jobs_named(listing, value)
        else:
            named += job_ids(value if has_key and key.lower() in ("job", "jobid") else word)
    if not named:
        raise UsageError(f"too few arguments for keyword:{verb}. Give the id of a job.")
    return for_each(listing, named, action)


def job_ids(text: str) -> list[str]:
    found = ids.references(",".join(text.split()))
    if any(each.step for each in found):
        raise UsageError(f"Invalid job id specified: {text[:80]} is a step. Leave out its dot.")
    return [each.job for each in found]


def jobs_named(listing: Listing, name: str) -> list[str]:
    """Return the ids of the caller's unfinished jobs and arrays of this name."""
    if not (rows := listing.rows(Search(names=[name], mine=True))):
        raise UsageError(f"Invalid job id specified: you have no job named {name[:80]!r}.")
    return list(dict.fromkeys(row.array for row in rows))


def for_each(listing: Listing, named: list[str], action: Action) -> int:
    """Apply an action to each job, report refusals as Slurm does, and return the exit code."""
    by_base: dict[str, list[JobRow]] = defaultdict(list)
    for row in listing.rows(Search(jobs=named, ended_after=0.0)):
        by_base[row.array].append(row)
    exit_code = 0
    for job in dict.fromkeys(named):
        index = index_of(job)
        rows = [row for row in by_base[base_id(job)] if index is None or index in row.indices]
        try:
            if not rows:
                raise NotFound(job)
            action(listing, job, rows)
            continue
        except NotFound:
            message = f"Invalid job id specified for job {job}"
        except Forbidden as error:
            message = f"Access/permission denied for job {job}: {error}"
        except UsageError as error:
            message = f"{error} for job {job}"
        except (InvalidArgument, JobRejected) as error:
            message = f"Requested operation was refused for job {job}: {error}"
        print(escape_controls(message), file=sys.stderr)
        exit_code = 1
    return exit_code


def require_unfinished(rows: list[JobRow]) -> JobRow:
    """Return the first of a job's rows that has not ended."""
    for row in rows:
        if not row.status.state.is_final:
            return row
    raise UsageError("Job has already finished")


def _set_held(listing: Listing, job: str, rows: list[JobRow], path: str) -> None:
    require_unfinished(rows)
    listing.connection.call("POST", path, None, body=Named([job]))


def _requeue(listing: Listing, job: str, rows: list[JobRow], hold: bool) -> None:
    first = rows[0]
    if first.status.is_batch and not first.has_script and first.status.directory is not None:
        raise UsageError("Only batch jobs are accepted or processed")
    if not first.status.may_requeue:
        raise UsageError("Requested operation is presently disabled")
    if all(row.status.state is JobState.QUEUED for row in rows):
        raise UsageError("Job is pending execution")
    listing.connection.call("POST", "/jobs/requeue", None, body=Named([job]), query={"hold": hold})
