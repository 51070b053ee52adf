"""`scontrol update`, for the options of jobs and the states of nodes."""

import re
from functools import partial
from typing import Any

from msgspec.structs import replace

from shoal.client.remote import api_path
from shoal.compat.slurm import messages
from shoal.compat.slurm.commands.scontrol_changes import (
    for_each,
    job_ids,
    jobs_named,
    require_unfinished,
)
from shoal.compat.slurm.listing.jobs import JobRow, Listing
from shoal.compat.slurm.messages import UsageError, quoted
from shoal.compat.slurm.submit.dependencies import parse_dependency, without_forgotten
from shoal.compat.slurm.submit.site import Site
from shoal.compat.slurm.syntax import values
from shoal.protocol.control import Named, Update
from shoal.protocol.search import Search
from shoal.records.control import Changes
from shoal.records.dependencies import dependencies_of
from shoal.records.jobs import JobSpec
from shoal.records.nodes import check_drain_reason

# The keys whose values only Slurm's commands use, and the fields of `Details` that keep them.
_DETAILS = {"Comment": "comment", "WCKey": "wckey", "StdOut": "stdout", "StdErr": "stderr"}
_IGNORED = ("MailUser", "MailType", "TimeMin", "Account", "QOS", "ReservationName")
_JOB_KEYS = (
    *("JobId", "JobName", "TimeLimit", "Dependency", "ArrayTaskThrottle", "Partition", "StartTime"),
    *("Requeue", "Priority", "Nice", "ReqNodeList", "ExcNodeList", *_DETAILS),
)
_NODE_KEYS = ("NodeName", "State", "Reason")
_SYNONYMS = {
    "job": "JobId",
    "name": "JobName",
    "time": "TimeLimit",
    "eligibletime": "StartTime",
    "nodelist": "ReqNodeList",
    "node": "NodeName",
}


def run(words: list[str]) -> int:
    asked, listing = _read(words), Listing()
    if "NodeName" in asked:
        return _update_nodes(listing, asked)
    if "JobId" in asked:
        named = job_ids(asked.pop("JobId"))
    else:
        named = jobs_named(listing, asked.pop("JobName")) if "JobName" in asked else []
    if not named:
        raise UsageError("No valid entity in update command. Begin it with JobId= or NodeName=.")
    if not asked:
        raise UsageError("No changes specified")
    for key in _IGNORED:
        if asked.pop(key, None) is not None:
            messages.warn(f"{key} is ignored. To move a job to another queue, give Partition=.")
    # A wrong value is refused before any job is changed.
    return for_each(listing, named, partial(_update_job, asked, _fields(listing, asked)))


def _read(words: list[str]) -> dict[str, str]:
    """Return the `Key=Value` words by their full keys. `Key+=5` becomes `Key=+5`."""
    if len(words) > 1 and "=" not in words[0]:  # as in `update job 12 ...`
        words = [f"{words[0]}={words[1]}", *words[2:]]
    is_node = any(re.match("node(name)?=", word, re.IGNORECASE) for word in words)
    known, asked = _NODE_KEYS if is_node else (*_JOB_KEYS, *_IGNORED), {}
    for word in words:
        if not (match := re.fullmatch(r"(\w+)([+-]?)=(.*)", word, re.DOTALL)):
            raise UsageError(f"Invalid input: {quoted(word)}. Write each change as Key=Value.")
        short = match[1].lower()
        keys = [key for key in known if key.lower().startswith(short)]
        key = _SYNONYMS.get(short) or (keys[0] if len(keys) == 1 else "")
        if key not in known or (match[2] and key != "TimeLimit"):
            others = ", ".join(_NODE_KEYS if is_node else _JOB_KEYS)
            raise UsageError(
                f"Update of this parameter is not supported: {quoted(word)}\n"
                f"These can be given: {others}. For a job's resources, submit it again."
            )
        asked[key] = match[2] + match[3]
    return asked


def _fields(listing: Listing, asked: dict[str, str]) -> dict[str, Any]:
    """Return the fields of `Changes` that are the same for every job."""
    fields: dict[str, Any] = {}
    for key, value in asked.items():
        match key:
            case "JobName":
                fields["name"] = value
            case "TimeLimit" if not _is_relative(value):
                seconds = values.parse_time(value)
                fields |= {"time_limit": seconds} if seconds else {"lifts_time_limit": True}
            case "Dependency":
                fields |= _dependencies(listing, value)
            case "ArrayTaskThrottle":
                fields["array_limit"] = values.parse_count(value, least=0)
            case "Partition":
                fields |= _partition(listing, value)
            case "StartTime":
                fields["begin"] = values.parse_begin(value)
            case "Requeue":
                fields["may_requeue"] = bool(values.parse_count(value, least=0))
            case "Priority" if priority := values.parse_count(value, least=0):
                fields["priority"] = priority
            case "Nice":
                nice = values.parse_count(value.removeprefix("-"), least=0)
                fields["priority"] = nice if value.startswith("-") else -nice
            case "ReqNodeList" | "ExcNodeList":
                field = "required_nodes" if key == "ReqNodeList" else "excluded_nodes"
                fields[field] = tuple(sorted(listing.nodes_named(value))) if value else ()
    return fields


def _update_job(
    asked: dict[str, str], fields: dict[str, Any], listing: Listing, job: str, rows: list[JobRow]
) -> None:
    row, fields = require_unfinished(rows), dict(fields)
    needs_waiting = asked.keys() & {"Dependency", "Partition", "StartTime", "StdOut", "StdErr"}
    if needs_waiting and all(each.state != "PENDING" for each in rows):
        raise UsageError("Job is no longer pending execution")
    if _is_relative(change := asked.get("TimeLimit", "")):
        if row.status.time_limit is None:
            raise UsageError("There is no time limit to add to or subtract from")
        seconds = (values.parse_time(change[1:]) or 0) * (1 if change[0] == "+" else -1)
        if row.status.time_limit + seconds <= 0:
            raise UsageError("TimeLimit decrement larger than current time limit")
        fields["time_limit"] = row.status.time_limit + seconds
    kept = _DETAILS | {"Partition": "partition"}
    if details := {field: asked[key] for key, field in kept.items() if key in asked}:
        fields["annotations"] = replace(row.details, **details).to_annotations()
    if fields:
        listing.connection.call("POST", "/jobs/update", None, body=Update(job, Changes(**fields)))
    if "Priority" in asked and "priority" not in fields:  # Slurm's priority 0 is a hold
        listing.connection.call("POST", "/jobs/hold", None, body=Named([job]))


def _is_relative(time: str) -> bool:
    return time.startswith(("+", "-")) and time != "-1"


def _dependencies(listing: Listing, text: str) -> dict[str, Any]:
    def exists(job: str) -> bool:
        return bool(listing.rows(Search(jobs=[job], ended_after=0.0)))

    spec = JobSpec(command=("-",), **without_forgotten(parse_dependency(text), exists))
    return {
        "dependencies": dependencies_of(spec),
        "needs_one_dependency": spec.needs_one_dependency,
    }


def _partition(listing: Listing, name: str) -> dict[str, Any]:
    site = Site.fetch(listing.connection)
    if (where := site.partition(name)) is None:
        raise UsageError(f"Invalid partition name specified: {quoted(name)}. `sinfo` lists them.")
    queue = site.queue_of(where.queue)
    default_label = queue.default_label if queue else ""
    return {
        "queue": where.queue,
        "node_label": default_label if where.label is None else where.label,
    }


def _update_nodes(listing: Listing, asked: dict[str, str]) -> int:
    state = asked.get("State", "").upper()
    if state not in ("DRAIN", "DRAINING", "DRAINED", "DOWN", "RESUME", "UNDRAIN", "IDLE"):
        raise UsageError("Invalid node state specified. Give State=DRAIN, DOWN or RESUME.")
    leaves = state.startswith("D")
    reason = check_drain_reason(asked.get("Reason", ""))
    if leaves and not reason:
        raise UsageError("You must specify a reason when DOWNING or DRAINING a node. Add Reason=.")
    for node in sorted(listing.nodes_named(asked["NodeName"])):
        path = f"{api_path(node, 'node')}/{'drain' if leaves else 'resume'}"
        query = {"force": state == "DOWN", "reason": reason} if leaves else {}
        listing.connection.call("POST", path, None, query=query)
    return 0
