"""The subcommands that submit, inspect and cancel jobs on a shared cluster."""

import sys
from typing import Annotated

import typer

from shoal.cli import views
from shoal.cli.common import AsJson, JobArgument, Ship, connect, flag, print_json
from shoal.cli.follow import exit_code, failure_message
from shoal.cli.job_flags import takes_job_flags
from shoal.cli.terminal import say
from shoal.display.line_prefix import repeat_prefixes
from shoal.protocol.api import PAGE_SIZE
from shoal.records.jobs import JobSpec, JobState
from shoal.submit.submission import submit_job
from shoal.util.units import parse_duration

_HISTORY_IN_TABLE = 20


@takes_job_flags
def submit(spec: JobSpec, ship: Ship = None) -> None:
    """Queue a job, print its id, and return."""
    from shoal.client.connection import ApiConnection
    from shoal.client.remote import RemoteJobs

    print(submit_job(RemoteJobs(ApiConnection()), spec, ship))


def jobs(
    user: Annotated[str | None, flag(metavar="NAME", help="Only this user's.")] = None,
    queue: Annotated[str | None, flag(metavar="PATH", help="Only in or below this queue.")] = None,
    state: Annotated[
        JobState | None, typer.Option(case_sensitive=False, help="Only in this state.")
    ] = None,
    everything: Annotated[bool, flag("--all", help="Every finished job, however old.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the unfinished jobs and the latest finished ones."""
    history = None if everything else PAGE_SIZE if as_json else _HISTORY_IN_TABLE
    found = connect().jobs(user=user, queue=queue, state=state, history=history)
    (print_json if as_json else views.print_jobs)(found)
    if sum(job.state.is_final for job in found) == history:
        say(f"only the latest {history} finished jobs are listed. --all lists the rest.")


def status(job: JobArgument, as_json: AsJson = False) -> None:
    """Show a job, its workers, the resources reserved for it, and the workers to be preempted."""
    client = connect()
    found = client.status(job)
    if as_json:
        print_json(found)
    else:
        views.print_status(found, client.why(job) if found.state is JobState.QUEUED else None)


def why(job: JobArgument, as_json: AsJson = False) -> None:
    """Say why a job is waiting."""
    (print_json if as_json else views.print_why)(connect().why(job))


def events(job: JobArgument, as_json: AsJson = False) -> None:
    """List what has happened to a job and its workers."""
    found = connect().events(job)
    if as_json:
        for event in found:
            print_json(event)
    else:
        views.print_events(found)


def logs(
    job: JobArgument,
    worker: Annotated[int | None, flag(metavar="W", help="Only this worker, no prefix.")] = None,
    tail: Annotated[int | None, flag(metavar="N", help="Only each worker's last lines.")] = None,
    follow: Annotated[bool, flag("--follow", "-f", help="Continue until the job ends.")] = False,
) -> None:
    """Print what a job's workers wrote to stdout and stderr."""
    client = connect()
    chunks = client.stream_logs(job, worker, tail=tail, follow=follow)
    if sys.stdout.isatty() and worker is None and client.status(job).max_workers > 1:
        chunks = repeat_prefixes(chunks)
    for data in chunks:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def wait(
    job: JobArgument,
    timeout: Annotated[str | None, flag(metavar="TIME", help="Give up after, say, 90s.")] = None,
) -> None:
    """Wait for a job to end, and exit 0 only if it succeeded."""
    ended = connect().wait(job, parse_duration(timeout) if timeout else None)
    if ended.state is not JobState.SUCCEEDED:
        say(failure_message(ended))
        raise typer.Exit(exit_code(ended))


def cancel(jobs: Annotated[list[str], typer.Argument(metavar="JOB...", help="Their ids.")]) -> None:
    """Stop jobs. Workers get SIGTERM, or notice if they heed it, and SIGKILL after the grace."""
    client = connect()
    for found in [client.status(job) for job in jobs]:
        client.cancel(found.id)
        if found.state.is_final:
            say(f"job {found.id} had already ended: it is {found.state}")


def signal(
    job: JobArgument,
    name: Annotated[str, typer.Argument(metavar="SIGNAL", help="Such as USR1, SIGUSR1 or 10.")],
) -> None:
    """Send a signal to the main process of each of a job's running workers."""
    connect().signal(job, name)
