"""The subcommands that list an array's elements, and submit a job or such elements again."""

from pathlib import Path

from shoal.cli import views
from shoal.cli.common import JOB, JSON, SHIP, connect, print_json
from shoal.cli.parsing import command, flag, switch
from shoal.submit.options import parse_env_flags


@command()
@JOB
@JSON
def elements(job: str, as_json: bool) -> None:
    """List an array's elements, one to a line."""
    (print_json if as_json else views.print_jobs)(connect().elements(job))


@command()
@JOB
@switch("--failed", "Only an array's failed elements.")
@flag("--env", "K=V", "Set a variable; repeat.", multiple=True)
@SHIP
def rerun(job: str, failed: bool, env: tuple[str, ...], ship: Path | None) -> None:
    """Submit your job again, with your present environment, and print the new id."""
    print(connect().rerun(job, failed=failed, env=parse_env_flags(list(env)), ship=ship))
