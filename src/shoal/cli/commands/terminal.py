"""`shoal shell` and `shoal exec`: a terminal on allocated resources, and a way into a job."""

from contextlib import closing
from pathlib import Path

from click.exceptions import Exit

from shoal.cli.common import JOB, SHIP
from shoal.cli.job_flags import job_command
from shoal.cli.parsing import INTEGER, argument, command, flag, switch
from shoal.client.execs import describe_exec
from shoal.client.terminal import PLACEHOLDER, run_attached, run_shell
from shoal.protocol.home import is_controller_expected
from shoal.records.jobs import JobSpec
from shoal.submit.options import parse_env_flags


@SHIP
def _shell(spec: JobSpec, ship: Path | None) -> None:
    """Open a terminal on allocated resources, which are freed when it exits."""
    from shoal.cli.commands.run import controller_for

    with controller_for(spec, is_shared=is_controller_expected()) as jobs:
        code = run_shell(jobs, spec, ship)
    raise Exit(code)


shell = job_command(_shell, name="shell", default_command=PLACEHOLDER)


@command()
@JOB
@argument("words", "-- COMMAND...", "Runs without a shell; for one: sh -c LINE.", nargs=-1)
@flag("--worker", "W", "The worker to run in (default: the first).", type=INTEGER)
@switch("--pty", "Give the command a terminal.")
@flag("--env", "K=V", "Set a variable; repeat.", multiple=True)
@flag("--directory", "DIR", "Run here, and not in the worker's directory.")
def exec(
    job: str,
    words: tuple[str, ...],
    worker: int | None,
    pty: bool,
    env: list[str],
    directory: str | None,
) -> None:
    """Run a command inside a running job, and exit as it does."""
    from shoal.client.connection import ApiConnection
    from shoal.client.remote import RemoteJobs

    request = describe_exec(words, worker, parse_env_flags(env), directory)
    with closing(ApiConnection()) as connection:
        link = RemoteJobs(connection).connect_exec(job)
    raise Exit(run_attached(link, request, pty=pty))
