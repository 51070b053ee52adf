"""The client's end of an exec: one command that runs inside a job, with its streams."""

import logging
import os
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue

from shoal.errors import InvalidArgument, ShoalError, Unavailable
from shoal.protocol import messages
from shoal.protocol.api import STATUS_CODES
from shoal.protocol.execs import CHUNK_BYTES, HEARTBEAT_INTERVAL, WINDOW, Link, Receipts
from shoal.protocol.messages import ExecRequest, Message
from shoal.records.jobs import Exit, JobSpec

logger = logging.getLogger(__name__)

_ERRORS = {status: kind for kind, status in STATUS_CODES.items()}


class Exec:
    """A command in a job. Call `start`, then read `output` to its end, and then `exit` is set.

    Threads of its own serve the connection, so its caller may be slow and not count as gone.
    """

    def __init__(self, link: Link, request: ExecRequest) -> None:
        self.exit = Exit()
        self._link = link
        self._outgoing = SimpleQueue[tuple[Message, bytes] | None]()
        self._incoming = SimpleQueue[tuple[Message, bytes]]()
        self._credit = WINDOW
        self._has_credit = threading.Condition()
        self._is_closed = False
        self.send(request)
        for target in (self._send_all, self._receive_all):
            threading.Thread(target=target, daemon=True).start()

    def start(self) -> bool:
        """Wait until the command runs. False if it could not start, and then `exit` says why."""
        while isinstance(message := self._next()[0], messages.ExecWaiting):
            logger.warning("%s", message.message)
        return isinstance(message, messages.ExecStarted)

    def output(self) -> Iterator[tuple[bytes, bool]]:
        """Yield each chunk of output, and whether it is of stderr."""
        receipts = Receipts()
        while isinstance((received := self._next())[0], messages.ExecOutput):
            yield received[1], received[0].is_stderr
            if receipt := receipts.add(len(received[1])):
                self.send(receipt)

    def feed(self, read: Callable[[], bytes]) -> None:
        """Start a thread that sends what `read` returns to the command's stdin, until b"".

        It reads no faster than the command does.
        """

        def feed() -> None:
            while True:
                with self._has_credit:
                    self._has_credit.wait_for(lambda: self._credit > 0 or self._is_closed)
                if self._is_closed:
                    return
                data = read()
                with self._has_credit:
                    self._credit -= len(data)
                self.send(messages.ExecInput(), data)
                if not data:
                    return

        threading.Thread(target=feed, daemon=True).start()

    def send(self, message: Message, payload: bytes = b"") -> None:
        """Queue a message for the node. A signal handler may call this."""
        self._outgoing.put((message, payload))

    def close(self) -> None:
        """Hang up, which ends the command if it still runs."""
        with self._has_credit:
            was_closed, self._is_closed = self._is_closed, True
            self._has_credit.notify_all()
        if not was_closed:
            self._outgoing.put(None)
            self._link.close()

    @property
    def returncode(self) -> int:
        """The exit code, or minus the signal that ended the command, as in `subprocess`."""
        return -self.exit.signal if self.exit.signal else self.exit.code or 0

    def _next(self) -> tuple[Message, bytes]:
        message, payload = self._incoming.get()
        if isinstance(message, messages.ExecRefused):
            raise _ERRORS.get(message.status, ShoalError)(message.error)
        if isinstance(message, messages.ExecEnded):
            self.exit = message.exit
        return message, payload

    def _send_all(self) -> None:
        with suppress(OSError):  # `_receive_all` reports it
            while True:
                try:
                    if (item := self._outgoing.get(timeout=HEARTBEAT_INTERVAL)) is None:
                        return
                except Empty:
                    item = messages.Heartbeat(), b""
                self._link.send(*item)

    def _receive_all(self) -> None:
        message: Message = messages.Heartbeat()
        try:
            while not isinstance(message, messages.ExecEnded | messages.ExecRefused):
                message, payload = self._link.receive()
                if isinstance(message, messages.ExecConsumed):
                    with self._has_credit:
                        self._credit += message.size
                        self._has_credit.notify_all()
                elif not isinstance(message, messages.Heartbeat):
                    self._incoming.put((message, payload))
        except OSError:
            lost = "the connection to the controller was lost, which ends the command."
            self._incoming.put((messages.ExecRefused(STATUS_CODES[Unavailable], lost), b""))
        self.close()


def describe_exec(
    command: Sequence[str | os.PathLike[str]],
    worker: int | None,
    env: Mapping[str, str] | None,
    directory: str | os.PathLike[str] | None,
) -> ExecRequest:
    """Return the request for a command, or raise InvalidArgument if it could not be a job's."""
    if isinstance(command, str):
        raise InvalidArgument(f"give the command as a list, as in ['sh', '-c', {command!r}].")
    words = tuple(os.fspath(word) for word in command)
    spec = JobSpec(command=words, environment=dict(env or {}))
    place = None if directory is None else os.fspath(directory)
    return ExecRequest(
        command=spec.command, worker=worker, environment=spec.environment, directory=place
    )


def run_captured(
    link: Link, request: ExecRequest, input: bytes
) -> subprocess.CompletedProcess[bytes]:
    """Run a command with this input, and return its output. shoal's own word ends its stderr."""
    command, stdout, stderr = Exec(link, request), bytearray(), bytearray()
    chunks = (input[at : at + CHUNK_BYTES] for at in range(0, len(input), CHUNK_BYTES))
    try:
        if command.start():
            command.feed(lambda: next(chunks, b""))
            for data, is_stderr in command.output():
                (stderr if is_stderr else stdout).extend(data)
    finally:
        command.close()
    if command.exit.reason:
        stderr += f"shoal: the command {command.exit}\n".encode(errors="backslashreplace")
    return subprocess.CompletedProcess(
        list(request.command), command.returncode, bytes(stdout), bytes(stderr)
    )
