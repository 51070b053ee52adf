"""A job as people describe it, turned into what the controller is sent."""

import os
import re
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from shoal.errors import InvalidArgument
from shoal.protocol.api import Jobs
from shoal.records.jobs import JobSpec, Mode
from shoal.resources import Resources
from shoal.util.units import parse_duration, parse_size

ELASTIC_RESTARTS = 3


def describe_job(
    command: Sequence[str | os.PathLike[str]],
    *,
    workers: int | str | tuple[int, int] = 1,
    mode: str | None = None,
    cpus: float = 1,
    memory: int | str = 0,
    gpus: int = 0,
    queue: str | None = None,
    node_label: str | None = None,
    priority: int = 0,
    name: str = "",
    time_limit: float | str | None = None,
    env: Mapping[str, str] | None = None,
    max_restarts: int | None = None,
) -> JobSpec:
    """The job runs in this process's directory, with its environment and `env` on top."""
    if isinstance(command, str):
        raise InvalidArgument(f"give the command as a list, as in ['sh', '-c', {command!r}].")
    low, high, is_range = _parse_workers(workers)
    chosen = _parse_mode(mode) if mode else Mode.ELASTIC if is_range else Mode.GANG
    if max_restarts is None:
        max_restarts = ELASTIC_RESTARTS if chosen is Mode.ELASTIC else 0
    return JobSpec(
        command=tuple(os.fspath(word) for word in command),
        directory=_working_directory(),
        environment={**os.environ, **(env or {})},
        mode=chosen,
        min_workers=low,
        max_workers=high,
        resources=Resources.of(
            cpus, parse_size(memory) if isinstance(memory, str) else memory, gpus
        ),
        queue=queue,
        node_label=node_label,
        priority=priority,
        name=name,
        time_limit=parse_duration(time_limit) if isinstance(time_limit, str) else time_limit,
        max_restarts=max_restarts,
    )


def submit_job(jobs: Jobs, spec: JobSpec, ship: str | os.PathLike[str] | None) -> str:
    if ship is not None:
        from shoal.submit.shipping import packed  # slow to load, and most jobs ship nothing

        with packed(ship) as archive:
            spec = replace(spec, bundle=jobs.upload(archive))
    return jobs.submit(spec)


def _parse_workers(workers: int | str | tuple[int, int]) -> tuple[int, int, bool]:
    text = ":".join(map(str, workers)) if isinstance(workers, tuple) else str(workers)
    match = re.fullmatch(r"\s*(-?\d{1,18})\s*(?::\s*(-?\d{1,18})\s*)?", text)
    if match is None:
        raise InvalidArgument(f"-n takes a number or MIN:MAX, as in -n 4 or -n 2:8, not {text!r}.")
    return int(match[1]), int(match[2] or match[1]), match[2] is not None


def _parse_mode(mode: str) -> Mode:
    try:
        return Mode(mode.lower())
    except ValueError:
        raise InvalidArgument(f"--mode is one of {', '.join(Mode)}, not {mode!r}.") from None


def _working_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise InvalidArgument("the current directory no longer exists. Move to another.") from None
