"""`shoal run`."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType
from typing import Annotated, BinaryIO

import typer

from shoal.cli.follow import exit_code, follow, verdict
from shoal.cli.job_flags import takes_job_flags
from shoal.cli.terminal import Screen, say
from shoal.errors import InvalidArgument
from shoal.protocol.api import Jobs
from shoal.records.jobs import JobSpec, JobState
from shoal.resources import counted


@takes_job_flags
def run(
    spec: JobSpec,
    events: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the job's events as JSON Lines.")
    ] = None,
) -> None:
    """Run a job, stream its output, and exit 0 only if it succeeds."""
    screen = Screen(marked=spec.max_workers > 1)
    with ExitStack() as cleanup:
        events_file = cleanup.enter_context(_open_events(events)) if events else None
        jobs = cleanup.enter_context(_own_controller(spec))
        job = jobs.submit(spec)
        interruptions = cleanup.enter_context(_cancel_on_signals(jobs, job))
        status = follow(jobs, job, screen, events_file)
    if status.state is not JobState.SUCCEEDED:
        screen.say(verdict(status))
        raise typer.Exit(128 + interruptions[0] if interruptions else exit_code(status))


def _open_events(path: Path) -> BinaryIO:
    try:
        return path.open("wb")
    except OSError as error:
        raise InvalidArgument(f"cannot write --events {path}: {error.strerror}.") from None


@contextmanager
def _own_controller(spec: JobSpec) -> Iterator[Jobs]:
    from shoal.controller.embedded import embed, node_for
    from shoal.engines.machine import count_gpus

    node = node_for(spec)
    if node.resources.gpus and node.resources.gpus > (present := count_gpus()):
        say(
            f"the job asks for {counted(node.resources.gpus, 'GPU')} in all and this machine has "
            f"{present}, so some workers are given GPUs that do not exist"
        )
    with embed([node]) as jobs:
        yield jobs


@contextmanager
def _cancel_on_signals(jobs: Jobs, job: str) -> Iterator[list[int]]:
    """The first Ctrl-C gives the workers their grace, and the second does not."""
    received: list[int] = []

    def cancel(number: int, _: FrameType | None) -> None:
        grace = 0.0 if received else None
        received.append(number)
        # In a thread, since the signal may have interrupted a call on `jobs`.
        threading.Thread(target=jobs.cancel, args=(job, grace), daemon=True).start()

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, cancel) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
