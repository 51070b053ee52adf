"""Slurm's `--dependency`, as the fields of a `JobSpec`."""

import re
from collections.abc import Callable
from typing import Any

from shoal.compat.slurm.messages import UsageError, quoted
from shoal.compat.slurm.syntax.ids import job_id
from shoal.errors import InvalidArgument

_FIELDS = {
    "after": "after_start",
    "afterany": "after_any",
    "afterok": "after",
    "afternotok": "after_failure",
    "aftercorr": "after_element",
}


def parse_dependency(text: str) -> dict[str, Any]:
    """Return every field of `JobSpec` that says which jobs to wait for. Empty text means none."""
    if "," in text and "?" in text:
        raise _problem(text, "join its parts with , (all) or with ? (any), and not with both")
    jobs: dict[str, list[str]] = {field: [] for field in _FIELDS.values()}
    is_singleton = False
    kind = "afterany"
    for part in re.split("[,?]", text) if text not in ("", "0") else []:
        words = part.split(":")
        if part.lower() == "singleton":
            is_singleton = True
            continue
        if not part[:1].isdigit():  # a bare id is of the kind before it, as in afterok:1,2
            kind = words.pop(0).lower()
        if kind not in _FIELDS:
            raise _problem(text, f"the kinds are {', '.join(_FIELDS)} and singleton")
        if not words or not all(words):
            raise _problem(text, "a job id is missing. Was a variable empty?")
        jobs[_FIELDS[kind]] += [_awaited(word, kind, text) for word in words]
    return {
        **{field: tuple(dict.fromkeys(ids)) for field, ids in jobs.items()},
        "after_namesakes": is_singleton,
        "needs_one_dependency": "?" in text,
    }


def without_forgotten(fields: dict[str, Any], exists: Callable[[str], bool]) -> dict[str, Any]:
    """Return the fields without the dependencies on unknown jobs, which count as met."""
    kept = {
        field: tuple(each for each in fields[field] if exists(each.partition("+")[0]))
        for field in _FIELDS.values()
    }
    if fields["needs_one_dependency"] and fields | kept != fields:
        return parse_dependency("")
    return fields | kept


def _awaited(word: str, kind: str, text: str) -> str:
    job, has_delay, minutes = word.partition("+")
    if has_delay and not (kind == "after" and re.fullmatch("[0-9]{1,7}", minutes)):
        raise _problem(text, "only after takes a delay in minutes, as in after:12+5")
    try:
        return job_id(job) + (f"+{int(minutes) * 60}" if has_delay and int(minutes) else "")
    except InvalidArgument:
        raise _problem(
            text, f"{quoted(job)} is no job id. `sbatch --parsable` prints one"
        ) from None


def _problem(text: str, cause: str) -> UsageError:
    return UsageError(f"Job dependency problem in {quoted(text)}: {cause}")
