"""Keeping readers away from a state while it is changed in place."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


class StateLock:
    """A lock keeps out other threads, but a signal's handler runs in the middle of this one."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._failure: BaseException | None = None

    @contextmanager
    def reading(self) -> Iterator[None]:
        """After a change that failed halfway, this raises its error again, so nothing is saved."""
        with self._lock:
            if self._failure is not None:
                raise self._failure
            yield

    @contextmanager
    def changing(self) -> Iterator[None]:
        with _signals_put_off(), self._lock:
            try:
                yield
            except BaseException as failure:
                self._failure = failure
                raise


@contextmanager
def _signals_put_off() -> Iterator[None]:
    """A mask would not do: another thread would take the signal, and Python handle it here."""
    arrived: list[int] = []
    try:
        with ExitStack() as restore:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    if callable(handler := signal.getsignal(number)):
                        restore.callback(signal.signal, number, handler)
                        signal.signal(number, lambda number, _: arrived.append(number))
            yield
    finally:
        for late in arrived:
            signal.raise_signal(late)
