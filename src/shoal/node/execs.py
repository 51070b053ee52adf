"""The node's end of an exec: a process that runs one more command inside a worker.

It is a child of the worker's supervisor, so the command shares the worker's memory limit and ends
with it. It has its own connection to the controller, so a slow client holds up nothing else.
"""

import fcntl
import math
import os
import select
import signal
import subprocess
import termios
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from shoal.node import processes
from shoal.node.files import NodeFiles
from shoal.protocol import environment, messages
from shoal.protocol.blocking import Channel
from shoal.protocol.execs import CHUNK_BYTES, WINDOW, Receipts
from shoal.protocol.handshake import Contact, Rejected
from shoal.protocol.messages import Launch, StartExec, TerminalSize
from shoal.records.jobs import Exit

# What the command started gets this long to write what it holds, or to act on a hang-up.
_LINGER = 0.5
_KILL_INTERVAL = 0.02
_IGNORED_BY_PARENTS = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)

Explain = Callable[[Exception, Launch], str]


def start(files: NodeFiles, worker: Launch, order: StartExec, explain: Explain) -> int:
    """Fork the process that serves an exec, and return its pid.

    `worker` has the worker's final environment. `explain` words a command's failure to start.
    """
    supervisor = os.getpid()
    if pid := os.fork():
        return pid
    try:
        signal.set_wakeup_fd(-1)
        # Copies of the supervisor's descriptors would hide its death from the agent.
        for name in os.listdir("/proc/self/fd"):
            if int(name) > 2:
                with suppress(OSError):
                    os.close(int(name))
        processes.die_with(supervisor)
        processes.adopt_orphans()
        with suppress(OSError, Rejected):
            _serve(files, worker, order, explain)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _serve(files: NodeFiles, worker: Launch, order: StartExec, explain: Explain) -> None:
    secret, node = worker.environment[environment.SECRET], worker.environment[environment.NODE]
    controller = Channel.dial(Contact.read(files.contact), secret, node, worker.worker)
    controller.send(messages.AttachExec(order.key))
    # Nothing runs unless the controller confirms that the client is still there.
    request = controller.receive()[0]
    if not isinstance(request, messages.ExecRequest):
        return
    directory = os.path.join(worker.directory, request.directory or "").rstrip("/") or "/"
    variables = worker.environment | {"PWD": directory} | request.environment
    launch = replace(worker, command=request.command, directory=directory, environment=variables)
    try:
        command = _Command(controller, launch, request.terminal)
    except (OSError, ValueError) as error:
        ending = Exit(code=127, never_started=True, reason=explain(error, launch))
    else:
        try:
            controller.send(messages.ExecStarted())
            ending = command.relay()
        finally:
            command.hang_up()
    controller.send(messages.ExecEnded(ending))
    while True:  # closing with messages unread would reset the connection, and lose the last output
        controller.receive()


class _Command:
    """A running command, on pipes or a pseudo-terminal, whose streams go to the controller."""

    def __init__(self, controller: Channel, launch: Launch, terminal: TerminalSize | None) -> None:
        self._controller = controller
        self._signals = processes.watch_signals(signal.SIGCHLD)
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
        self._process = subprocess.Popen(
            launch.command,
            cwd=launch.directory,
            env=launch.environment,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
            umask=-1 if launch.umask is None else launch.umask,
            preexec_fn=None if terminal is None else _take_terminal,
        )
        for descriptor in {stdin, stdout, stderr}:
            os.close(descriptor)
        for descriptor in (own_stdin, *self._is_stderr):
            os.set_blocking(descriptor, False)
        self._stdin: int | None = own_stdin
        self._input = bytearray()
        self._is_input_over = False
        self._is_mid_line = False
        self._receipts = Receipts()
        self._credit = WINDOW
        self._kill_at = math.inf

    def relay(self) -> Exit:
        """Carry the command's streams until it has ended and all of its output is sent."""
        while self._process.returncode is None or self._is_stderr:
            poll = select.poll()
            for descriptor in (self._signals, self._controller.socket.fileno()):
                poll.register(descriptor, select.POLLIN)
            for descriptor in self._is_stderr if self._credit > 0 else ():
                poll.register(descriptor, select.POLLIN)
            if self._input and self._stdin is not None:
                poll.register(self._stdin, select.POLLOUT)
            wait = max(self._kill_at - time.monotonic(), 0)
            ready = dict(poll.poll(None if wait == math.inf else wait * 1000))
            if self._signals in ready:
                self._reap()
            if self._controller.socket.fileno() in ready:
                self._handle(*self._controller.receive())
            self._write_input(is_broken=bool(ready.get(self._stdin or -1, 0) & ~select.POLLOUT))
            is_due = time.monotonic() >= self._kill_at
            if is_due:
                self._kill_at = time.monotonic() + _LINGER
                if self._credit > 0:  # otherwise they may only be waiting for the client
                    processes.signal_descendants(signal.SIGKILL)
            for descriptor in list(self._is_stderr):
                if self._credit > 0 and (is_due or descriptor in ready):
                    self._copy_output(descriptor)
        code = self._process.returncode
        return Exit(code=code) if code >= 0 else Exit(signal=-code)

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

    def _reap(self) -> None:
        with suppress(BlockingIOError):
            os.read(self._signals, 4096)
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
            self._controller.send(receipt)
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
            self._controller.send(messages.ExecOutput(self._is_stderr[descriptor]), data)
        else:
            del self._is_stderr[descriptor]
            os.close(descriptor)


def _take_terminal() -> None:
    """Make stdin this new session's controlling terminal, with the signals of job control."""
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    for number in _IGNORED_BY_PARENTS:
        signal.signal(number, signal.SIG_DFL)
