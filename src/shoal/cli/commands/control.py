"""The subcommands that change submitted jobs: cancel, hold, release, requeue and update."""

import click

from shoal.cli.common import JOB, connect
from shoal.cli.parsing import INTEGER, argument, command, flag, switch
from shoal.cli.terminal import say

_JOBS = argument("jobs", "JOB...", "Their ids.", nargs=-1, required=True)
_STATES = click.Choice(["queued", "held", "running"], case_sensitive=False)


@command()
@argument("jobs", "[JOB...]", "Their ids.", nargs=-1)
@switch("--mine", "Only your own.")
@flag("--name", "NAME", "Only those with this name.")
@flag("--queue", "PATH", "Only in or below this queue.")
@flag("--state", None, "Only in this state.", type=_STATES)
def cancel(
    jobs: tuple[str, ...], mine: bool, name: str | None, queue: str | None, state: str | None
) -> None:
    """Stop jobs. Workers get SIGTERM, or notice if they heed it, and SIGKILL after the grace."""
    done = connect()._cancel(jobs, mine, name, queue, state)
    for job, final_state in done.ended.items():
        say(f"job {job} had already ended: it is {final_state}")
    if mine or (name, queue, state) != (None, None, None):
        if done.jobs:
            print(*done.jobs, sep="\n")
        else:
            say("no job was cancelled: none that you may cancel matches")


@command()
@_JOBS
def hold(jobs: tuple[str, ...]) -> None:
    """Keep jobs from starting until they are released. One that runs goes on."""
    connect().hold(jobs)


@command()
@_JOBS
def release(jobs: tuple[str, ...]) -> None:
    """Let held jobs start."""
    connect().release(jobs)


@command()
@_JOBS
def requeue(jobs: tuple[str, ...]) -> None:
    """Stop running jobs with notice, and queue them again."""
    connect().requeue(jobs)


@command()
@JOB
@flag("--priority", "P", "Higher goes first in its queue.", type=INTEGER)
@flag("--time-limit", "TIME", "Counted from the start of its run.")
@flag("--queue", "PATH", "Not for a job that runs.")
@flag("--name", "NAME", "Shown in lists.")
def update(
    job: str, priority: int | None, time_limit: str | None, queue: str | None, name: str | None
) -> None:
    """Change a job's options, under the same rules as a submission."""
    connect().update(job, priority=priority, time_limit=time_limit, queue=queue, name=name)
