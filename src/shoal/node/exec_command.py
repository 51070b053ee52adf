"""The command of an exec or a task on its node: its streams, its signals and its end."""

import fcntl
import math
import os
import select
import signal
import subprocess
import termios
import time
from contextlib import suppress

from msgspec.structs import replace

from shoal.errors import InvalidArgument
from shoal.node import processes, signalling
from shoal.node.exec_links import ExecLink, TaskLink
from shoal.protocol import messages
from shoal.protocol.execs import CHUNK_BYTES, WINDOW, Receipts
from shoal.protocol.messages import ExecRequest, Launch, TerminalSize
from shoal.records.jobs import Exit

# What the command started gets this long to write what it holds, or to act on a hang-up.
_LINGER = 0.5
_KILL_INTERVAL = 0.02
_IGNORED_BY_PARENTS = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)


class Command:
    """A running command, on pipes or a pseudo-terminal, whose streams go to the controller."""

    def __init__(self, link: ExecLink, launch: Launch, request: ExecRequest) -> None:
        self._link, terminal = link, request.terminal
        self._is_task = isinstance(link, TaskLink)
        self._signals = processes.watch_signals(signal.SIGCHLD, signal.SIGTERM)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        if launch.umask is not None:
            os.umask(launch.umask)
        self._terminal: int | None = None
        if terminal is None:
            (stdin, own_stdin), (own_stdout, stdout), (own_stderr, stderr) = (
                os.pipe() for _ in range(3)
            )
            self._is_stderr = {own_stdout: False, own_stderr: True}
        else:
            self._terminal, stdin = os.openpty()
            stdout = stderr = stdin
            own_stdin = os.dup(self._terminal)
            self._is_stderr = {os.dup(self._terminal): False}
            self._resize(terminal)
        files = _open_files(request, launch.directory)
        self._process = subprocess.Popen(
            launch.command,
            cwd=launch.directory,
            env=launch.environment,
            stdin=files.get(0, stdin),
            stdout=files.get(1, stdout),
            stderr=files.get(2, stderr),
            start_new_session=True,
            preexec_fn=None if terminal is None else _take_terminal,
        )
        for descriptor in {stdin, stdout, stderr, *files.values()}:
            os.close(descriptor)
        for descriptor in (own_stdin, *self._is_stderr):
            os.set_blocking(descriptor, False)
        self._stdin: int | None = own_stdin
        self._input = bytearray()
        self._is_input_over = False
        self._is_mid_line = False
        self._receipts = Receipts()
        self._credit = WINDOW
        self._kill_at = self._term_at = math.inf
        self._termination: signalling.Termination | None = None

    def relay(self) -> Exit:
        """Carry the command's streams until it has ended and all of its output is sent."""
        while self._process.returncode is None or self._is_stderr or self._has_grace():
            poll = select.poll()
            for descriptor in (self._signals, *self._link.descriptors):
                poll.register(descriptor, select.POLLIN)
            for descriptor in self._is_stderr if self._may_send else ():
                poll.register(descriptor, select.POLLIN)
            if self._input and self._stdin is not None:
                poll.register(self._stdin, select.POLLOUT)
            wait = max(min(self._kill_at, self._term_at, self._link.due) - time.monotonic(), 0)
            ready = dict(poll.poll(None if wait == math.inf else wait * 1000))
            if self._signals in ready:
                self._reap()
            is_readable = not ready.keys().isdisjoint(self._link.descriptors)
            if is_readable or time.monotonic() >= self._link.due:
                self._handle(*(self._link.receive() or (messages.Heartbeat(), b"")))
            if self._termination is not None and time.monotonic() >= self._term_at:
                self._term_at = self._termination.advance()
            self._write_input(is_broken=bool(ready.get(self._stdin or -1, 0) & ~select.POLLOUT))
            is_due = time.monotonic() >= self._kill_at
            if is_due:
                self._kill_at = time.monotonic() + _LINGER
                # Without credit they may only be waiting for the client.
                if self._may_send and not self._has_grace():
                    processes.signal_descendants(signal.SIGKILL)
            for descriptor in list(self._is_stderr):
                if self._may_send and (is_due or descriptor in ready):
                    self._copy_output(descriptor)
        code = self._process.returncode
        ending = Exit(code=code) if code >= 0 else Exit(signal=-code)
        return replace(ending, signalled=self._termination is not None)

    def hang_up(self) -> None:
        """End all that is left of the command, with SIGHUP and soon after with SIGKILL."""
        self._reap()
        if processes.has_children():
            processes.signal_descendants(signal.SIGHUP)
        kill_at = time.monotonic() + _LINGER
        while processes.has_children() and time.monotonic() < kill_at + _LINGER:
            if time.monotonic() >= kill_at:
                processes.signal_descendants(signal.SIGKILL)
            select.select([self._signals], [], [], _KILL_INTERVAL)
            self._reap()

    @property
    def _may_send(self) -> bool:
        return self._credit + self._link.extra_credit > 0

    def _has_grace(self) -> bool:
        """Return whether processes are left that a stop gives time, though their wrapper ended."""
        return self._termination is not None and processes.has_children()

    def _reap(self) -> None:
        with suppress(BlockingIOError):
            if signal.SIGTERM in os.read(self._signals, 4096) and self._is_task:
                self._termination = self._termination or signalling.Termination()
                self._term_at = time.monotonic()
        for pid, code in processes.reap():
            if pid == self._process.pid and self._process.returncode is None:
                self._process.returncode = code
                self._kill_at = time.monotonic() + _LINGER

    def _handle(self, message: messages.Message, payload: bytes) -> None:
        match message:
            case messages.ExecInput() if payload:
                self._input += payload
                self._is_mid_line = not payload.endswith((b"\n", b"\r"))
                if len(self._input) > 2 * WINDOW:
                    raise ConnectionError("the client ignores the window")
            case messages.ExecInput() if self._terminal is not None:
                # A terminal has no end but this key, and inside a line it only ends the line.
                key = termios.tcgetattr(self._terminal)[6][termios.VEOF]
                self._input += key * (1 + self._is_mid_line)
            case messages.ExecInput():
                self._is_input_over = True
            case messages.ExecConsumed(size):
                self._credit += size
            case messages.ExecResize(size):
                self._resize(size)
            case messages.ExecSignal(number) if self._is_task:
                signalling.signal_tasks(number, [os.getpid()])
            case messages.ExecSignal(number) if self._process.returncode is None:
                with suppress(OSError):
                    os.killpg(self._process.pid, number)

    def _resize(self, size: TerminalSize) -> None:
        if self._terminal is not None:
            termios.tcsetwinsize(self._terminal, (size.rows, size.columns))

    def _write_input(self, is_broken: bool) -> None:
        used = len(self._input)  # input that nobody can read any more is dropped
        if self._input and self._stdin is not None and not is_broken:
            try:
                used = os.write(self._stdin, self._input)
            except BlockingIOError:
                return
            except OSError:
                self._is_input_over = True
        del self._input[:used]
        if receipt := self._receipts.add(used):
            self._link.send(receipt)
        if self._is_input_over and not self._input and self._stdin is not None:
            os.close(self._stdin)
            self._stdin = None

    def _copy_output(self, descriptor: int) -> None:
        try:
            data = os.read(descriptor, CHUNK_BYTES)
        except BlockingIOError:
            if self._process.returncode is None or processes.has_children():
                return
            data = b""  # only a process outside the exec still has it open
        except OSError:  # how a terminal says that nobody has it open
            data = b""
        if data:
            self._credit -= len(data)
            self._link.send(messages.ExecOutput(self._is_stderr[descriptor]), data)
        else:
            del self._is_stderr[descriptor]
            os.close(descriptor)


def _open_files(request: ExecRequest, directory: str) -> dict[int, int]:
    """Open the files that take the place of streams, and return them by the stream's number."""
    # Always appending, since other tasks or the other stream may have the same file.
    writing = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if request.appends else os.O_TRUNC)
    files = {}
    for number, name in enumerate([request.stdin, request.stdout, request.stderr]):
        if name is not None:
            path = os.path.join(directory, name)
            try:
                if number:
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                files[number] = os.open(path, writing if number else os.O_RDONLY, 0o666)
            except OSError as error:
                raise InvalidArgument(f"cannot open {path!r}: {error.strerror}") from None
    return files


def _take_terminal() -> None:
    """Make stdin this new session's controlling terminal, with the signals of job control."""
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    for number in _IGNORED_BY_PARENTS:
        signal.signal(number, signal.SIG_DFL)
