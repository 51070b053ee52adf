"""The job flags that `shoal run` and `shoal submit` share, derived from the list of job options."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from shoal.cli.parsing import INTEGER, Command, Decorator, argument, command, flag, switch
from shoal.submit.options import JOB_OPTIONS, JobOption
from shoal.submit.submission import describe_job

_SETTINGS: dict[Any, dict[str, Any]] = {
    str: {"type": str},
    int: {"type": INTEGER},
    float: {"type": float},
    list[str]: {"multiple": True},
}


def job_command(
    handler: Callable[..., None], name: str | None = None, default_command: tuple[str, ...] = ()
) -> Command:
    """Make a function a subcommand that takes a job's command and the job flags.

    The function's first parameter receives the JobSpec that is made from them.
    """

    @wraps(handler)
    def with_flags(words: tuple[str, ...], **values: Any) -> None:
        options = {option.name: option.from_flag(values.pop(option.name)) for option in JOB_OPTIONS}
        handler(describe_job(words or default_command, **options), **values)

    for option in reversed(JOB_OPTIONS):
        _flag_for(option)(with_flags)
    without_shell = "Runs without a shell; for one: sh -c LINE."
    metavar = "[-- COMMAND...]" if default_command else "-- COMMAND..."
    argument("words", metavar, without_shell, nargs=-1)(with_flags)
    # Flags after the first word of the job's command belong to that command, even without `--`.
    return command(name, context_settings={"allow_interspersed_args": False})(with_flags)


def _flag_for(option: JobOption) -> Decorator:
    names = " ".join(option.flags)
    if option.flag_type is bool:
        return switch(names, option.help)
    settings = _SETTINGS[option.flag_type]
    return flag(names, option.metavar, option.help, default=option.default, **settings)
