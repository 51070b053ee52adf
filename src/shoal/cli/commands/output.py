"""The subcommands that bring back what a job wrote: its output and its files."""

import sys
import time

from shoal.cli.common import JOB, connect
from shoal.cli.parsing import INTEGER, argument, command, flag, switch
from shoal.cli.terminal import say
from shoal.display.line_prefix import repeat_prefixes
from shoal.records.jobs import Event


@command()
@JOB
@flag("--worker", "W", "Only this worker, no prefix.", type=INTEGER)
@flag("--tail", "N", "Only each worker's last lines.", type=INTEGER)
@switch("--follow -f", "Continue until the job ends.")
def logs(job: str, worker: int | None, tail: int | None, follow: bool) -> None:
    """Print what a job's workers wrote to stdout and stderr."""
    is_line_open = False

    def mark(start: Event) -> None:
        nonlocal is_line_open
        if is_line_open and sys.stdout.isatty() and sys.stderr.isatty():
            print(file=sys.stderr)
        is_line_open = False
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(start.time))
        element = "" if start.job == job else f" of {start.job}"
        who = f"worker {start.worker}{element}"
        say(f"{who}, attempt {start.attempt}, began on {start.node} at {when}")

    client = connect()
    chunks = client.stream_logs(job, worker, tail=tail, follow=follow, on_attempt=mark)
    if sys.stdout.isatty() and worker is None and client.status(job).max_workers > 1:
        chunks = repeat_prefixes(chunks)
    for data in chunks:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
        is_line_open = not data.endswith(b"\n")


@command()
@JOB
@argument("path", "PATH", "A file or folder, relative to the shipped directory.")
@argument("destination", "[DESTINATION]", "As for cp. By default, here.", required=False)
@flag("--node", "NAME", "From this node, if the job ran on several.")
def fetch(job: str, path: str, destination: str | None, node: str | None) -> None:
    """Copy back a file or folder that a job with --ship wrote."""
    connect().fetch(job, path, destination, node=node)
