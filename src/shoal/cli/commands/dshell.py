"""`shoal dshell`: running a command line of YARN's DistributedShell as an independent job."""

import sys
import time

import click
from click.exceptions import Exit

from shoal.cli.commands.run import run_and_follow
from shoal.cli.parsing import command
from shoal.cli.terminal import say
from shoal.compat.dshell.flags import USAGE, Flags, WrongUsage
from shoal.compat.dshell.job import job_from_flags, timeout_from_flags
from shoal.errors import ShoalError
from shoal.records.jobs import JobSpec, JobState
from shoal.util.units import format_duration

_SUCCEEDED, _OTHER_ERROR, _FAILED, _WRONG_USAGE = 0, 1, 2, 255


@command(
    add_help_option=False,
    context_settings={"ignore_unknown_options": True, "allow_extra_args": True},
)
@click.pass_context
def dshell(context: click.Context) -> None:
    """Run a shell command in containers, with the flags of YARN's DistributedShell."""
    raise Exit(main(context.args))


def main(arguments: list[str]) -> int:
    """Run `shoal dshell`, and return the exit code that DistributedShell's client would."""
    try:
        flags = Flags(["--help"] if arguments == ["-h"] else arguments)
        if "help" in flags:
            print(USAGE)
            return _SUCCEEDED
        state = _run(job_from_flags(flags, warn=say), timeout_from_flags(flags))
    except WrongUsage as error:
        print(USAGE, end="\n\n", file=sys.stderr)
        say(str(error))
        return _WRONG_USAGE
    except ShoalError as error:
        say(str(error))
        return _OTHER_ERROR
    return _SUCCEEDED if state is JobState.SUCCEEDED else _FAILED


def _run(spec: JobSpec, timeout: float) -> JobState:
    began = time.monotonic()
    state = run_and_follow(spec, timeout=timeout if timeout > 0 else None).state
    if state is JobState.CANCELLED and 0 < timeout <= time.monotonic() - began:
        say(f"it timed out after {format_duration(timeout)}. Raise --timeout, or give 0 for none.")
    return state
