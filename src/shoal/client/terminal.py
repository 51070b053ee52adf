"""Connecting this process's streams, terminal and signals to a command that runs inside a job."""

import logging
import os
import select
import signal
import termios
import threading
import tty
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Protocol

from msgspec.structs import replace

from shoal.client.execs import Exec
from shoal.errors import InvalidArgument
from shoal.protocol.api import Jobs
from shoal.protocol.execs import CHUNK_BYTES, Link
from shoal.protocol.messages import ExecRequest, ExecResize, ExecSignal, TerminalSize
from shoal.records.jobs import JobSpec
from shoal.submit.submission import submit_job

logger = logging.getLogger(__name__)

# What a shell's workers run. It only keeps their resources: the shell itself is an exec.
PLACEHOLDER = ("sleep", "2147483647")
_USERS_SHELL = ("/bin/sh", "-c", '[ -x "$SHELL" ] && exec "$SHELL"; exec /bin/sh')
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class JobsWithExec(Jobs, Protocol):
    """A controller's jobs, with a way into them."""

    def connect_exec(self, job: str) -> Link: ...


class _Interrupted(BaseException):
    """A signal told this process to leave. Its argument is the signal's number."""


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
        request = replace(request, terminal=_size(), environment=term | request.environment)
    try:
        with ExitStack() as cleanup:
            command = cleanup.enter_context(closing(Exec(link, request)))
            cleanup.enter_context(_handling(dict.fromkeys(_ENDING_SIGNALS, _leave)))
            if command.start():
                cleanup.enter_context(_raw_terminal(command) if pty else _forwarding(command))
                command.feed(cleanup.enter_context(_stdin_reader()))
                for data, is_stderr in command.output():
                    _write(2 if is_stderr else 1, data)
    except _Interrupted as interruption:
        return 128 + int(interruption.args[0])
    except BrokenPipeError:  # the reader has left, as after `| head`
        return 128 + signal.SIGPIPE
    if command.exit.reason:
        logger.warning("the %s %s", "shell" if request.holds_job else "command", command.exit)
    return command.returncode if command.returncode >= 0 else 128 - command.returncode


def _leave(number: int) -> None:
    raise _Interrupted(number)


@contextmanager
def _forwarding(command: Exec) -> Iterator[None]:
    """Pass signals on to a command that has no terminal. The third that asks for an end leaves."""
    endings: list[int] = []

    def forward(number: int) -> None:
        endings.extend([number] * (number in _ENDING_SIGNALS))
        if len(endings) > 2:
            _leave(number)
        command.send(ExecSignal(number))

    with _handling(dict.fromkeys([*_ENDING_SIGNALS, signal.SIGUSR1, signal.SIGUSR2], forward)):
        yield


@contextmanager
def _raw_terminal(command: Exec) -> Iterator[None]:
    """Pass every key and each change of size to the command, and restore the terminal after."""
    if not os.isatty(0):
        yield
        return
    saved = termios.tcgetattr(0)

    def restore() -> None:
        with suppress(termios.error):  # the terminal may be gone
            termios.tcsetattr(0, termios.TCSANOW, saved)

    def resize(_: int) -> None:
        command.send(ExecResize(_size()))

    def take(number: int) -> None:
        tty.setraw(0, termios.TCSANOW)  # which keeps what was typed ahead
        resize(number)

    def suspend(_: int) -> None:
        restore()
        os.kill(os.getpid(), signal.SIGSTOP)

    handlers = {signal.SIGWINCH: resize, signal.SIGTSTP: suspend, signal.SIGCONT: take}
    try:
        with _handling(handlers | dict.fromkeys([signal.SIGUSR1, signal.SIGUSR2], _leave)):
            take(0)
            yield
    finally:
        restore()


@contextmanager
def _handling(handlers: Mapping[signal.Signals, Callable[[int], None]]) -> Iterator[None]:
    """Handle these signals in the block, but for those that are ignored, as under nohup."""
    with ExitStack() as cleanup:
        for each in handlers if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(each) is not signal.SIG_IGN:
                earlier = signal.signal(each, lambda got, _: handlers[signal.Signals(got)](got))
                cleanup.callback(signal.signal, each, earlier)
        yield


@contextmanager
def _stdin_reader() -> Iterator[Callable[[], bytes]]:
    """Yield a function that reads stdin, and that takes nothing more once the block has ended."""
    over, ending = (open(end, "rb", 0) for end in os.pipe())  # noqa: SIM115

    def read() -> bytes:
        with suppress(OSError, ValueError):
            while select.select([0, over.fileno()], [], [])[0] == [0]:
                with suppress(BlockingIOError):
                    return os.read(0, CHUNK_BYTES)
        return b""

    with over, ending:
        yield read


def _write(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


def _size() -> TerminalSize:
    for descriptor in (0, 1, 2):
        with suppress(termios.error):
            return TerminalSize(*termios.tcgetwinsize(descriptor))
    return TerminalSize(24, 80)
