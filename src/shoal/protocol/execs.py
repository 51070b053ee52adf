"""The limits of an exec, which is one command run inside a running worker, and its flow control.

Its messages pass between a client and a process on the worker's node, by way of the controller.
Each end sends at most `WINDOW` bytes that the other has not used up. So no connection ever fills,
and a signal or a heartbeat never waits behind data.
"""

from typing import Protocol

from shoal.protocol.messages import ExecConsumed, Message

MAX_EXECS = 1024
MAX_EXECS_PER_WORKER = 64
CHUNK_BYTES = 1 << 16
WINDOW = 4 * CHUNK_BYTES
HEARTBEAT_INTERVAL = 2.0
# A client or a controller that says nothing for this long counts as gone.
SILENCE_TIMEOUT = 20.0
# A step's client that has lost its connection has this long to make another.
RETURN_TIMEOUT = 5.0


class Link(Protocol):
    """A client's blocking connection for one exec. Its methods raise OSError once it is lost."""

    def send(self, message: Message, payload: bytes = b"") -> None: ...

    def receive(self) -> tuple[Message, bytes]: ...

    def close(self) -> None: ...


class Receipts:
    """A count of the bytes that one end has used up, which it reports a chunk's worth at a time."""

    def __init__(self) -> None:
        self._unreported = 0

    def add(self, size: int) -> ExecConsumed | None:
        """Count `size` more bytes, and return the report to send, if one is due."""
        self._unreported += size
        if self._unreported < CHUNK_BYTES:
            return None
        report, self._unreported = ExecConsumed(self._unreported), 0
        return report
