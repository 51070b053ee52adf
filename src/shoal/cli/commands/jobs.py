"""The subcommands that submit, inspect and cancel jobs on a shared cluster."""

from pathlib import Path

import click
from click.exceptions import Exit

from shoal.cli import views
from shoal.cli.common import JOB, JSON, SHIP, connect, print_json
from shoal.cli.follow import exit_code, failure_message
from shoal.cli.job_flags import job_command
from shoal.cli.parsing import argument, command, flag, switch
from shoal.cli.terminal import say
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
@flag("--timeout", "TIME", "Give up after, say, 90s.")
def wait(job: str, timeout: str | None) -> None:
    """Wait for a job to end, and exit 0 only if it succeeded."""
    ended = connect().wait(job, parse_duration(timeout) if timeout else None)
    if ended.state is not JobState.SUCCEEDED:
        say(failure_message(ended))
        raise Exit(exit_code(ended))


@command()
@argument("jobs", "JOB...", "Their ids.", nargs=-1, required=True)
def cancel(jobs: tuple[str, ...]) -> None:
    """Stop jobs. Workers get SIGTERM, or notice if they heed it, and SIGKILL after the grace."""
    client = connect()
    for found in [client.status(job) for job in jobs]:
        client.cancel(found.id)
        if found.state.is_final:
            say(f"job {found.id} had already ended: it is {found.state}")


@command()
@JOB
@argument("name", "SIGNAL", "Such as USR1, SIGUSR1 or 10.")
def signal(job: str, name: str) -> None:
    """Send a signal to the main process of each of a job's running workers."""
    connect().signal(job, name)
