"""The flags that describe a job, for every command that starts one."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from shoal.cli.common import flag
from shoal.errors import InvalidArgument
from shoal.records.jobs import JobSpec
from shoal.submit.submission import describe_job


def job_from_flags(
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- COMMAND...", help="Runs without a shell; for one: sh -c LINE."),
    ] = None,
    workers: Annotated[
        str, flag("-n", "--workers", metavar="N|MIN:MAX", help="Workers. A range is elastic.")
    ] = "1",
    mode: Annotated[
        str | None, flag("--mode", metavar="MODE", help="gang (default), elastic or independent.")
    ] = None,
    cpus: Annotated[float, flag(metavar="N", help="CPUs for each worker (default 1).")] = 1,
    memory: Annotated[str, flag(metavar="SIZE", help="Memory for each, as 512MiB or 4G.")] = "0",
    gpus: Annotated[int, flag(metavar="N", help="GPUs for each. Others are hidden.")] = 0,
    queue: Annotated[str | None, flag(metavar="PATH", help="The queue to run in.")] = None,
    node_label: Annotated[str | None, flag(metavar="LABEL", help="Use these nodes.")] = None,
    priority: Annotated[int, flag(metavar="N", help="Higher goes first in its queue.")] = 0,
    name: Annotated[str, flag(metavar="TEXT", help="A name to know the job by.")] = "",
    time_limit: Annotated[str | None, flag(metavar="TIME", help="As 90s or 1h30m.")] = None,
    env: Annotated[list[str] | None, flag(metavar="K=V", help="Set a variable; repeat.")] = None,
    max_restarts: Annotated[
        int | None, flag(metavar="K", help="For any one worker: 3 if elastic, else 0.")
    ] = None,
) -> JobSpec:
    return describe_job(
        command or [],
        workers=workers,
        mode=mode,
        cpus=cpus,
        memory=memory,
        gpus=gpus,
        queue=queue,
        node_label=node_label,
        priority=priority,
        name=name,
        time_limit=time_limit,
        env=dict(map(_variable, env or [])),
        max_restarts=max_restarts,
    )


def takes_job_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Offer the job flags in place of a command's first parameter, which gets their JobSpec."""
    shared = inspect.signature(job_from_flags).parameters
    own = list(inspect.signature(command).parameters.values())[1:]

    def with_flags(**values: Any) -> None:
        command(job_from_flags(**{name: values.pop(name) for name in shared}), **values)

    parameters = [*shared.values(), *own]
    with_flags.__name__, with_flags.__doc__ = command.__name__, command.__doc__
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return with_flags


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise InvalidArgument(f"--env takes NAME=VALUE, not {text!r}.")
    return name, value
