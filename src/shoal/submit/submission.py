"""Building a `JobSpec` from a command and job options, and submitting it to a controller."""

import os
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from shoal.errors import InvalidArgument
from shoal.protocol import inheritance
from shoal.protocol.api import Jobs
from shoal.records.jobs import JobSpec, Mode
from shoal.resources import Resources
from shoal.submit.advice import advice_on
from shoal.submit.options import parse_options
from shoal.util.notices import warn

ELASTIC_RESTARTS = 3


def describe_job(command: Sequence[str | os.PathLike[str]], **options: Any) -> JobSpec:
    """Return the JobSpec for a command and job options, which are those of `Client.submit`.

    The job runs in this process's directory, with what it inherits and the `env` option on top.
    """
    if isinstance(command, str):
        raise InvalidArgument(f"give the command as a list, as in ['sh', '-c', {command!r}].")
    values = parse_options(options)
    min_workers, max_workers, is_range = values.pop("workers")
    if values["nodes"] and options.get("workers") in (None, 1):  # the flag's default, or Python's
        min_workers = max_workers = max(1, values["nodes"])
    values["mode"] = values["mode"] or (Mode.ELASTIC if is_range else Mode.GANG)
    if values["max_restarts"] is None:
        values["max_restarts"] = ELASTIC_RESTARTS if values["mode"] is Mode.ELASTIC else 0
    resources = Resources.of(values.pop("cpus"), values.pop("memory"), values.pop("gpus"))
    explicit = dict(values.pop("env") or {})
    return JobSpec(
        command=tuple(os.fspath(word) for word in command),
        directory=_working_directory(),
        environment=inheritance.inheritable(os.environ) | explicit,
        explicit_variables=tuple(explicit),
        umask=inheritance.current_umask(),
        min_workers=min_workers,
        max_workers=max_workers,
        resources=resources,
        **values,  # every other option is the field of the same name
    )


def submit_job(jobs: Jobs, spec: JobSpec, ship: str | os.PathLike[str] | None) -> str:
    """Submit a job and return its id. The directory `ship`, if given, is uploaded to run it in."""
    for line in advice_on(spec):
        warn(line)
    if ship is not None:
        spec = replace(spec, bundle=upload_directory(jobs, ship))
    return jobs.submit(spec)


def upload_directory(jobs: Jobs, directory: str | os.PathLike[str]) -> str:
    """Upload a directory, and return the value to give as a job's `bundle`."""
    from shoal.submit.shipping import packed  # slow to load, and most jobs ship nothing

    with packed(directory) as archive:
        return jobs.upload(archive)


def _working_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise InvalidArgument("the current directory no longer exists. Move to another.") from None
