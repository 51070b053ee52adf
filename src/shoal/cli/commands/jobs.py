"""The subcommands that submit, inspect and wait for jobs on a shared cluster."""

import math
import time
from contextlib import suppress
from pathlib import Path

import click
from click.exceptions import Exit

from shoal.cli import views
from shoal.cli.common import JOB, JSON, SHIP, connect, print_json
from shoal.cli.follow import exit_code, failure_message
from shoal.cli.job_flags import job_command
from shoal.cli.parsing import argument, command, flag, switch
from shoal.cli.terminal import say
from shoal.errors import StillRunning
from shoal.protocol.api import PAGE_SIZE
from shoal.records.jobs import JobSpec, JobState
from shoal.submit.submission import submit_job
from shoal.util.units import parse_duration

_HISTORY_IN_TABLE = 20


@job_command
@SHIP
def submit(spec: JobSpec, ship: Path | None) -> None:
    """Queue a job, print its id, and return."""
    from shoal.client.connection import ApiConnection
    from shoal.client.remote import RemoteJobs

    print(submit_job(RemoteJobs(ApiConnection()), spec, ship))


@command()
@flag("--user", "NAME", "Only this user's.")
@flag("--queue", "PATH", "Only in or below this queue.")
@flag("--state", None, "Only in this state.", type=click.Choice(JobState, case_sensitive=False))
@switch("--all everything", "Every finished job, however old.")
@JSON
def jobs(
    user: str | None, queue: str | None, state: JobState | None, everything: bool, as_json: bool
) -> None:
    """List the unfinished jobs and the latest finished ones."""
    history = None if everything else PAGE_SIZE if as_json else _HISTORY_IN_TABLE
    found = connect().jobs(user=user, queue=queue, state=state, history=history)
    (print_json if as_json else views.print_jobs)(found)
    if sum(job.state.is_final for job in found) == history:
        say(f"only the latest {history} finished jobs are listed. --all lists the rest.")


@command()
@JOB
@JSON
def status(job: str, as_json: bool) -> None:
    """Show a job, its workers, the resources reserved for it, and the workers to be preempted."""
    client = connect()
    found = client.status(job)
    if as_json:
        print_json(found)
    else:
        views.print_status(found, client.why(job) if found.state is JobState.QUEUED else None)


@command()
@JOB
@JSON
def why(job: str, as_json: bool) -> None:
    """Say why a job is waiting."""
    (print_json if as_json else views.print_why)(connect().why(job))


@command()
@JOB
@JSON
def events(job: str, as_json: bool) -> None:
    """List what has happened to a job and its workers."""
    found = connect().events(job)
    if as_json:
        for event in found:
            print_json(event)
    else:
        views.print_events(found)


@command()
@JOB
@argument("more", "[JOB...]", nargs=-1)
@flag("--timeout", "TIME", "Give up after, say, 90s.")
def wait(job: str, more: tuple[str, ...], timeout: str | None) -> None:
    """Wait for jobs to end, and exit 0 only if all succeeded."""
    client, seconds = connect(), parse_duration(timeout) if timeout else math.inf
    deadline, code = time.monotonic() + seconds, 0
    for each in more:  # so that a wrong id does not show only after hours
        with suppress(StillRunning):
            client.wait(each, 0)
    for each in dict.fromkeys([job, *more]):
        try:
            ended = client.wait(each, deadline - time.monotonic())
        except StillRunning:
            ended = client.status(each)
        if not ended.state.is_final:
            raise StillRunning(f"job {each} is still {ended.state} after {seconds:g}s.")
        if ended.state is not JobState.SUCCEEDED:
            say(failure_message(ended))
            code = code or exit_code(ended)
    raise Exit(code)


@command()
@JOB
@argument("name", "SIGNAL", "Such as USR1, SIGUSR1 or 10.")
def signal(job: str, name: str) -> None:
    """Send a signal to the main process of each of a job's running workers."""
    connect().signal(job, name)
