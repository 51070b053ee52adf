"""Connecting this process's streams, terminal and signals to a command that runs inside a job."""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Protocol

from msgspec.structs import replace

from shoal.client.execs import Exec
from shoal.client.streams import (
    ENDING_SIGNALS,
    Interrupted,
    handling,
    leave,
    raw_terminal,
    stdin_reader,
    terminal_size,
    write_all,
)
from shoal.errors import InvalidArgument
from shoal.protocol.api import Jobs
from shoal.protocol.execs import Link
from shoal.protocol.messages import ExecRequest, ExecResize, ExecSignal
from shoal.records.jobs import JobSpec
from shoal.submit.submission import submit_job

logger = logging.getLogger(__name__)

# What a shell's workers run. It only keeps their resources: the shell itself is an exec.
PLACEHOLDER = ("sleep", "2147483647")
_USERS_SHELL = ("/bin/sh", "-c", '[ -x "$SHELL" ] && exec "$SHELL"; exec /bin/sh')


class JobsWithExec(Jobs, Protocol):
    """A controller's jobs, with a way into them."""

    def connect_exec(self, job: str) -> Link: ...


def run_shell(jobs: JobsWithExec, spec: JobSpec, ship: str | os.PathLike[str] | None) -> int:
    """Allocate what `spec` asks for, run its command there, and free it. Returns the exit code.

    For the command `PLACEHOLDER`, the user's shell runs.
    """
    command = _USERS_SHELL if spec.command == PLACEHOLDER else spec.command
    if spec.array is not None:
        raise InvalidArgument("a shell cannot be an array. Leave out --array.")
    spec = replace(spec, command=PLACEHOLDER, name=spec.name or "shell", is_interactive=True)
    job = submit_job(jobs, spec, ship)
    try:
        link = jobs.connect_exec(job)
    except BaseException:
        with suppress(Exception):  # the controller cancels it too, only later
            jobs.cancel(job)
        raise
    request = ExecRequest(command=command, holds_job=True)
    return run_attached(link, request, pty=os.isatty(0))


def run_attached(link: Link, request: ExecRequest, *, pty: bool) -> int:
    """Run a command on this process's streams, and return its exit code, or 128 plus its signal."""
    if pty:
        term = {"TERM": os.environ["TERM"]} if "TERM" in os.environ else {}
        request = replace(request, terminal=terminal_size(), environment=term | request.environment)
    try:
        with ExitStack() as cleanup:
            command = cleanup.enter_context(closing(Exec(link, request)))
            cleanup.enter_context(handling(dict.fromkeys(ENDING_SIGNALS, leave)))
            if command.start():
                cleanup.enter_context(
                    raw_terminal(lambda size: command.send(ExecResize(size)))
                    if pty
                    else _forwarding(command)
                )
                command.feed(cleanup.enter_context(stdin_reader()))
                for data, is_stderr in command.output():
                    write_all(2 if is_stderr else 1, data)
    except Interrupted as interruption:
        return 128 + int(interruption.args[0])
    except BrokenPipeError:  # the reader has left, as after `| head`
        return 128 + signal.SIGPIPE
    if command.exit.reason:
        logger.warning("the %s %s", "shell" if request.holds_job else "command", command.exit)
    return command.returncode if command.returncode >= 0 else 128 - command.returncode


@contextmanager
def _forwarding(command: Exec) -> Iterator[None]:
    """Pass signals on to a command that has no terminal. The third that asks for an end leaves."""
    endings: list[int] = []

    def forward(number: int) -> None:
        endings.extend([number] * (number in ENDING_SIGNALS))
        if len(endings) > 2:
            leave(number)
        command.send(ExecSignal(number))

    with handling(dict.fromkeys([*ENDING_SIGNALS, signal.SIGUSR1, signal.SIGUSR2], forward)):
        yield
