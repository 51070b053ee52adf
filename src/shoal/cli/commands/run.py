"""`shoal run`: running a job in the foreground, on a shared or an embedded controller."""

import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path
from queue import SimpleQueue
from threading import TIMEOUT_MAX, Thread, Timer
from types import FrameType
from typing import TYPE_CHECKING, BinaryIO

from click.exceptions import Exit

from shoal.cli.common import SHIP
from shoal.cli.follow import exit_code, failure_message, follow, follow_array
from shoal.cli.job_flags import job_command
from shoal.cli.parsing import PATH, flag
from shoal.cli.screen import Screen
from shoal.cli.streams import OutputError
from shoal.cli.terminal import say
from shoal.errors import InvalidArgument, ShoalError, Unavailable
from shoal.protocol.api import Jobs, JobStatus
from shoal.protocol.home import is_controller_expected
from shoal.records.jobs import JobSpec, JobState
from shoal.submit.submission import submit_job

if TYPE_CHECKING:
    from shoal.client.terminal import JobsWithExec


@job_command
@SHIP
@flag("--events", "FILE", "Write the job's events as JSON Lines.", type=PATH)
def run(spec: JobSpec, ship: Path | None, events: Path | None) -> None:
    """Run a job, stream its output, and exit 0 only if it succeeds."""
    signals: list[int] = []
    status = run_and_follow(spec, ship=ship, events=events, signals=signals)
    if status.state is not JobState.SUCCEEDED:
        raise Exit(128 + signals[0] if signals else exit_code(status))


def run_and_follow(
    spec: JobSpec,
    *,
    ship: Path | None = None,
    events: Path | None = None,
    timeout: float | None = None,
    signals: list[int] | None = None,
) -> JobStatus:
    """Run a job, show its output and the reason for any failure, and return its final status.

    The job is cancelled after `timeout` seconds, or on a signal, whose number is then appended to
    `signals`. Raises Unavailable if it succeeds but some of its output could not be stored.
    """
    screen = Screen(prefixed=spec.max_workers > 1)
    with ExitStack() as cleanup:
        events_file = cleanup.enter_context(_open_events(events)) if events else None
        is_shared = is_controller_expected()
        jobs = cleanup.enter_context(controller_for(spec, is_shared=is_shared))
        job = submit_job(jobs, spec, ship)
        cleanup.enter_context(_cancel_on_signals(jobs, job, [] if signals is None else signals))
        cleanup.enter_context(_forward_signals(jobs, job))
        if timeout is not None:
            cleanup.callback(_cancel_after(timeout, jobs, job).cancel)
        try:
            status = (follow if spec.array is None else follow_array)(
                jobs, job, screen, events_file, is_shared
            )
        except (OutputError, OSError):
            # The job's output or events cannot be written, as after `| head`.
            jobs.cancel(job)
            raise
    if status.state is not JobState.SUCCEEDED:
        screen.say(failure_message(status))
    if screen.incomplete:
        place = "its node's disk" if is_shared else "the temporary folder (TMPDIR)"
        message = (
            f"some output of worker {', '.join(map(str, sorted(screen.incomplete)))} is missing, "
            f"because {place} was full or was cleaned, or `ulimit -f` is too low."
        )
        if status.state is JobState.SUCCEEDED:
            raise Unavailable(f"job {job} succeeded, but {message}")
        screen.say(message)
    return status


def _open_events(path: Path) -> BinaryIO:
    try:
        return path.open("wb")
    except OSError as error:
        raise InvalidArgument(f"cannot write --events {path}: {error.strerror}.") from None


def controller_for(spec: JobSpec, *, is_shared: bool) -> "AbstractContextManager[JobsWithExec]":
    """Return the shared controller, or else a private one that is sized for `spec`."""
    return _shared_controller() if is_shared else _embedded_controller(spec)


@contextmanager
def _shared_controller() -> Iterator["JobsWithExec"]:
    from shoal.client.connection import ApiConnection
    from shoal.client.remote import RemoteJobs

    with closing(ApiConnection()) as connection:
        yield RemoteJobs(connection)


@contextmanager
def _embedded_controller(spec: JobSpec) -> Iterator["JobsWithExec"]:
    """Run a controller inside this process, with local nodes that are sized for `spec`."""
    from shoal.controller.embedded import embed, nodes_for
    from shoal.engines.machine import check_gpus

    nodes = nodes_for(spec)
    check_gpus(spec, warn=say)
    if len(nodes) > 1:
        say(f"no cluster is running, so the {len(nodes)} nodes are all on this machine.")
    with embed(nodes) as jobs:
        yield jobs


def _cancel_after(delay: float, jobs: Jobs, job: str, grace: float | None = None) -> Timer:
    """Start and return a timer that cancels `job` after `delay` seconds.

    It runs in a thread even with no delay, since the main one may be inside a call on `jobs`.
    """

    def cancel() -> None:
        try:
            jobs.cancel(job, grace)
        except ShoalError as error:
            say(f"job {job} could not be cancelled: {error}")

    timer = Timer(min(delay, TIMEOUT_MAX), cancel)
    timer.daemon = True
    timer.start()
    return timer


@contextmanager
def _cancel_on_signals(jobs: Jobs, job: str, received: list[int]) -> Iterator[None]:
    """Cancel `job` on SIGINT, SIGTERM or SIGHUP, and append each signal to `received`.

    The first signal gives the workers their grace period, the second kills them at once, and the
    third raises KeyboardInterrupt without waiting for them.
    """

    def cancel(number: int, _: FrameType | None) -> None:
        if len(received) == 2:
            raise KeyboardInterrupt
        _cancel_after(0, jobs, job, grace=0.0 if received else None)
        received.append(number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    with _handling(numbers, cancel):
        yield


@contextmanager
def _forward_signals(jobs: Jobs, job: str) -> Iterator[None]:
    """Pass SIGUSR1 and SIGUSR2 on to the workers of `job`, in the order of their arrival."""
    # A thread sends them, since the main one may be inside a call on `jobs`.
    arrived: SimpleQueue[int] = SimpleQueue()

    def forward() -> None:
        while number := arrived.get():
            try:
                jobs.send_signal(job, number)
            except ShoalError as error:
                say(f"{signal.Signals(number).name}: {error}")

    Thread(target=forward, daemon=True).start()
    try:
        with _handling([signal.SIGUSR1, signal.SIGUSR2], lambda number, _: arrived.put(number)):
            yield
    finally:
        arrived.put(0)


@contextmanager
def _handling(
    numbers: list[signal.Signals], handler: Callable[[int, FrameType | None], None]
) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)
