"""The notice as a framework's callback hears it, for the length of one training."""

import os
import signal
import threading
from types import FrameType
from typing import Any

from shoal.protocol import environment
from shoal.training.notice.stopping import should_stop


class Listener:
    """`should_stop()` in a job, and SIGTERM outside one. Closing it gives SIGTERM back."""

    def __init__(self) -> None:
        self._is_in_job = environment.SECRET in os.environ
        self._has_come = False
        self._earlier: Any = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
        self.take_signal()
        self.has_notice()  # from the first call on, a job gets notice in place of SIGTERM

    def has_notice(self) -> bool:
        return should_stop() if self._is_in_job else self._has_come

    def take_signal(self) -> None:
        """Displace a handler of SIGTERM that the framework has set since."""
        _set_handler(self._earlier if self._is_in_job else self._handle)

    def close(self) -> None:
        _set_handler(self._earlier)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._has_come = True
        if callable(self._earlier):
            self._earlier(number, frame)


def _set_handler(handler: Any) -> None:
    if threading.current_thread() is threading.main_thread():  # no other may
        signal.signal(signal.SIGTERM, handler)
