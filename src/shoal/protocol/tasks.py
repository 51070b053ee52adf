"""The delivery of a task's messages, once and in order, across lost connections.

The controller only relays them, and drops those whose other end is away. So each end keeps what it
has sent until it has a receipt, and sends that again whenever the two are connected anew.
"""

from collections import deque
from typing import Any

from shoal.protocol.messages import TaskMessage

# A receipt is sent at least this often, so that small messages are not kept for ever.
RECEIPT_INTERVAL = 64


class Delivery:
    """One end's count of a task's messages, and those that it may have to send again."""

    def __init__(self, task: int) -> None:
        self.task = task
        self.unconfirmed: deque[tuple[TaskMessage, bytes]] = deque()
        self.received = 0
        self._sent = 0

    def wrap(self, message: Any, payload: bytes = b"") -> TaskMessage:
        """Number a message of an exec and keep it, and return what to send."""
        wrapped = TaskMessage(self.task, self._sent, message)
        self.unconfirmed.append((wrapped, payload))
        self._sent += 1
        return wrapped

    def confirm(self, count: int) -> int:
        """Forget the first `count` messages, and return the bytes of payload that this frees."""
        freed = 0
        while self.unconfirmed and self.unconfirmed[0][0].serial < count:
            freed += len(self.unconfirmed.popleft()[1])
        return freed

    def accept(self, message: TaskMessage) -> bool:
        """Count a message if it is the next. Any other is a repeat, or will be repeated."""
        is_next = message.serial == self.received
        self.received += is_next
        return is_next
