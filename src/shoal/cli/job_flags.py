"""The job flags that `shoal run` and `shoal submit` share, derived from the list of job options."""

from collections.abc import Callable
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer

from shoal.cli.common import flag
from shoal.submit.options import JOB_OPTIONS
from shoal.submit.submission import describe_job


def _parameter(name: str, kind: Any, default: Any, declaration: Any) -> Parameter:
    """Return a function parameter in the form from which Typer makes a flag or an argument."""
    annotation = Annotated[kind, declaration]
    return Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=annotation)


_COMMAND = _parameter(
    "command",
    list[str],
    None,
    typer.Argument(metavar="-- COMMAND...", help="Runs without a shell; for one: sh -c LINE."),
)
_JOB_FLAGS = [
    _parameter(o.name, o.flag_type, o.default, flag(*o.flags, metavar=o.metavar, help=o.help))
    for o in JOB_OPTIONS
]


def takes_job_flags(handler: Callable[..., None]) -> Callable[..., None]:
    """Decorate a subcommand so that it takes a job's command and the job flags.

    They replace the subcommand's first parameter, which receives the JobSpec made from them.
    """

    def with_flags(command: list[str] | None, **values: Any) -> None:
        options = {option.name: option.from_flag(values.pop(option.name)) for option in JOB_OPTIONS}
        handler(describe_job(command or [], **options), **values)

    _, *own_parameters = signature(handler).parameters.values()
    parameters = [_COMMAND, *_JOB_FLAGS, *own_parameters]
    with_flags.__name__, with_flags.__doc__ = handler.__name__, handler.__doc__
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    with_flags.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return with_flags
