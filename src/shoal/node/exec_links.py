"""The connections of an exec's process to the controller: a plain exec's, and a step's task's."""

import math
import select
import time
from contextlib import suppress

from shoal.backoff import ExponentialBackoff
from shoal.node.files import NodeFiles
from shoal.protocol import environment, messages
from shoal.protocol.blocking import Channel
from shoal.protocol.handshake import Contact, unless_refused
from shoal.protocol.messages import Launch, Message, StartExec
from shoal.protocol.tasks import Delivery

# A task may write this much while the controller is away, before it has to wait.
_BACKLOG_BYTES = 8 << 20

Received = tuple[Message, bytes]


class ExecLink:
    """The connection of an exec that ends with it. Its methods raise OSError once it is lost."""

    due = math.inf  # when `receive` must be called even if there is nothing to read

    def __init__(self, files: NodeFiles, worker: Launch, order: StartExec) -> None:
        self._files, self._worker, self._order = files, worker, order
        self._channel: Channel | None = None
        self._connect()

    @property
    def descriptors(self) -> list[int]:
        """Those that become readable when there is something to `receive`."""
        return [self._channel.socket.fileno()] if self._channel else []

    @property
    def extra_credit(self) -> int:
        """The bytes of output that may be sent beyond the window."""
        return 0

    def send(self, message: Message, payload: bytes = b"") -> None:
        assert self._channel is not None
        self._channel.send(message, payload)

    def receive(self) -> Received | None:
        """Read one message. None if it was only the link's own."""
        assert self._channel is not None
        return self._channel.receive()

    def finish(self) -> None:
        """Wait until the other end has had everything."""
        while True:  # closing with messages unread would reset the connection, and lose output
            self.receive()

    def _connect(self) -> None:
        variables, contact = self._worker.environment, Contact.read(self._files.contact)
        secret, node = variables[environment.SECRET], variables[environment.NODE]
        self._channel = Channel.dial(contact, secret, node, self._worker.worker)
        self._channel.send(messages.AttachExec(self._order.key, self._order.task))


class TaskLink(ExecLink):
    """The connection of a task, which is made again when it is lost, and loses no message.

    `receive` raises OSError or Rejected only once the controller says that the task is to end.
    """

    def __init__(self, files: NodeFiles, worker: Launch, order: StartExec) -> None:
        assert order.task is not None
        self._delivery = Delivery(order.task)
        self._backoff = ExponentialBackoff(initial=0.05, maximum=1.0)
        super().__init__(files, worker, order)

    @property
    def extra_credit(self) -> int:
        return 0 if self._channel else _BACKLOG_BYTES

    def send(self, message: Message, payload: bytes = b"") -> None:
        self._write(self._delivery.wrap(message, payload), payload)

    def receive(self) -> Received | None:
        if self._channel is None:
            select.select([], [], [], max(self.due - time.monotonic(), 0))
            self._connect()
            return None
        try:
            message, payload = self._channel.receive()
        except OSError:
            self._disconnect()
            return None
        self._backoff.reset()
        match unless_refused(message):
            case messages.TaskMessage() as wrapped if self._delivery.accept(wrapped):
                self._write(messages.TaskReceipt(wrapped.task, self._delivery.received))
                return wrapped.message, payload
            case messages.TaskReceipt(_, count):
                return messages.ExecConsumed(self._delivery.confirm(count)), b""
            case messages.TaskConnected():
                for unconfirmed in self._delivery.unconfirmed:
                    self._write(*unconfirmed)
            case messages.ExecSignal() | messages.StepStopping():  # from the controller itself
                return message, payload
            case messages.StepEnded():
                raise ConnectionAbortedError("the step is over")
        return None

    def finish(self) -> None:
        while self._delivery.unconfirmed:
            self.receive()

    def _connect(self) -> None:
        try:
            super()._connect()
            self.due = math.inf
        except (OSError, ValueError):
            self._disconnect()

    def _write(self, message: Message, payload: bytes = b"") -> None:
        if self._channel is not None:
            with suppress(OSError):  # `receive` finds the connection lost
                self._channel.send(message, payload)

    def _disconnect(self) -> None:
        if self._channel is not None:
            self._channel.close()
        self._channel, self.due = None, time.monotonic() + self._backoff.next_delay()
