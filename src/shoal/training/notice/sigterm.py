"""The notice outside a job, which is SIGTERM."""

import signal
import threading
from types import FrameType
from typing import Any


class SigtermFlag:
    """A flag that SIGTERM sets, once `install` is called. The earlier handler still runs."""

    def __init__(self) -> None:
        self.is_set = False
        self._earlier: Any = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL

    def install(self) -> bool:
        """Take SIGTERM over, and return False if this thread cannot."""
        return _set_handler(self._handle)

    def restore(self) -> None:
        """Give SIGTERM the handler that it had when this flag was made."""
        _set_handler(self._earlier)

    def is_installed(self) -> bool:
        return signal.getsignal(signal.SIGTERM) == self._handle

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.is_set = True
        if callable(self._earlier):
            self._earlier(number, frame)


def _set_handler(handler: Any) -> bool:
    if is_main := threading.current_thread() is threading.main_thread():  # no other may
        signal.signal(signal.SIGTERM, handler)
    return is_main
