"""The options of a job, each declared once for `shoal run`, `shoal submit` and `Client.submit`.

To add an option, give it an entry in `JOB_OPTIONS`, and a `JobSpec` field and a `Client.submit`
keyword of the same name.
"""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct

from shoal.errors import InvalidArgument
from shoal.records.jobs import Mode, OnTimeLimit
from shoal.util.signals import parse_signal
from shoal.util.units import parse_duration, parse_size


def _unchanged(value: Any) -> Any:
    return value


class JobOption(Struct, frozen=True):
    """One option of a job: its keyword in Python, its command-line flag, and its parser."""

    name: str  # the keyword, which with dashes for underscores is also the flag
    flag_type: Any  # a bool makes a switch, and a list makes a flag that may be repeated
    default: Any
    metavar: str | None
    help: str
    short_flag: str | None = None
    # Turns the flag's value into the keyword's, where the two differ in form.
    from_flag: Callable[[Any], Any] = _unchanged
    # Turns the keyword's value, which may be the default, into what the JobSpec is made from.
    parse: Callable[[Any], Any] = _unchanged

    @property
    def flags(self) -> tuple[str, ...]:
        long_flag = "--" + self.name.replace("_", "-")
        return (self.short_flag, long_flag) if self.short_flag else (long_flag,)


def _if_text(parse: Callable[[str], Any]) -> Callable[[Any], Any]:
    """Return a parser that applies `parse` to a string, and leaves a number or None as it is."""
    return lambda value: parse(value) if isinstance(value, str) else value


def _parse_workers(workers: int | str | tuple[int, int]) -> tuple[int, int, bool]:
    """Return the minimum and maximum number of workers, and whether they were given as a range."""
    text = ":".join(map(str, workers)) if isinstance(workers, tuple) else str(workers)
    match = re.fullmatch(r"\s*(-?\d{1,18})\s*(?::\s*(-?\d{1,18})\s*)?", text)
    if match is None:
        raise InvalidArgument(f"-n takes a number or MIN:MAX, as in -n 4 or -n 2:8, not {text!r}.")
    return int(match[1]), int(match[2] or match[1]), match[2] is not None


def _parse_mode(mode: str | None) -> Mode | None:
    try:
        return Mode(mode.lower()) if mode else None
    except ValueError:
        raise InvalidArgument(f"--mode is one of {', '.join(Mode)}, not {mode!r}.") from None


def _parse_on_time_limit(action: str | None) -> OnTimeLimit:
    try:
        return OnTimeLimit(action.lower()) if action else OnTimeLimit.FAIL
    except ValueError:
        raise InvalidArgument(f"--on-time-limit is fail or requeue, not {action!r}.") from None


def _parse_signal(given: int | str | None) -> int | None:
    return None if given is None else parse_signal(given)


def _parse_job_ids(jobs: str | int | Sequence[str | int] | None) -> tuple[str, ...]:
    """Return one job's id, or several, as a tuple without repeats."""
    listed = [jobs] if isinstance(jobs, str | int) else jobs or []
    return tuple(dict.fromkeys(map(str, listed)))


def parse_env_flags(settings: list[str] | None) -> dict[str, str]:
    variables = {}
    for text in settings or []:
        name, equals, value = text.partition("=")
        if not name or not equals:
            raise InvalidArgument(f"--env takes NAME=VALUE, not {text!r}.")
        variables[name] = value
    return variables


# In the order of `--help`.
JOB_OPTIONS = (
    JobOption(
        "workers",
        str,
        None,
        "N|MIN:MAX",
        "Workers. A range is elastic.",
        short_flag="-n",
        parse=lambda workers: _parse_workers(1 if workers is None else workers),
    ),
    JobOption(
        "mode", str, None, "MODE", "gang (default), elastic or independent.", parse=_parse_mode
    ),
    JobOption("nodes", int, None, "N", "Spread a gang evenly over N nodes."),
    JobOption("cpus", float, 1, "N", "CPUs for each worker (default 1)."),
    JobOption(
        "memory", str, 0, "SIZE", "Memory for each, as 512MiB or 4G.", parse=_if_text(parse_size)
    ),
    JobOption("gpus", int, 0, "N", "GPUs for each. Others are hidden."),
    JobOption("queue", str, None, "PATH", "The queue to run in."),
    JobOption("node_label", str, None, "LABEL", "Use these nodes."),
    JobOption("priority", int, 0, "N", "Higher goes first in its queue."),
    JobOption("name", str, "", "TEXT", "A name to know the job by."),
    JobOption(
        "array",
        str,
        None,
        "INDICES",
        "A job for each, as 0-99 or 0-99%10.",
        parse=lambda indices: None if indices is None else str(indices),
    ),
    JobOption(
        "after", list[str], None, "JOB", "Start once it has succeeded.", parse=_parse_job_ids
    ),
    JobOption("after_any", list[str], None, "JOB", "Once it has ended.", parse=_parse_job_ids),
    JobOption("after_failure", list[str], None, "JOB", "Once it has failed.", parse=_parse_job_ids),
    JobOption("hold", bool, False, None, "Wait for `shoal release`."),
    JobOption(
        "output",
        str,
        None,
        "PATTERN",
        "Also write the output to this file.",
        parse=lambda pattern: None if pattern is None else os.path.expanduser(pattern),
    ),
    JobOption("time_limit", str, None, "TIME", "As 90s or 1h30m.", parse=_if_text(parse_duration)),
    JobOption(
        "on_time_limit",
        str,
        "fail",
        "ACTION",
        "fail (default) or requeue.",
        parse=_parse_on_time_limit,
    ),
    JobOption(
        "grace", str, None, "TIME", "From the notice to SIGKILL.", parse=_if_text(parse_duration)
    ),
    JobOption(
        "notice_signal", str, None, "SIG", "Also send the notice as this.", parse=_parse_signal
    ),
    JobOption(
        "resume",
        str,
        None,
        "JOB",
        "Go on from a job that ran out of time.",
        parse=lambda job: None if job is None else str(job),
    ),
    JobOption("env", list[str], None, "K=V", "Set a variable; repeat.", from_flag=parse_env_flags),
    JobOption("max_restarts", int, None, "K", "For any one worker: 3 if elastic, else 0."),
    JobOption("no_local_rank", bool, False, None, "For commands that launch their own ranks."),
)


def parse_options(given: dict[str, Any]) -> dict[str, Any]:
    """Return every job option's parsed value by name, using the default where none is given."""
    if unknown := given.keys() - {option.name for option in JOB_OPTIONS}:
        raise TypeError(f"unknown job options: {', '.join(sorted(unknown))}")
    return {
        option.name: option.parse(given.get(option.name, option.default)) for option in JOB_OPTIONS
    }
