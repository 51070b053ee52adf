"""A lock that keeps checkpoints from reading the training state while it is updated in place."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


class StateLock:
    """A lock on the training state, which also defers SIGINT and SIGTERM during an update.

    A signal handler runs on the updating thread, so it could otherwise checkpoint half an update.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._failure: BaseException | None = None

    @property
    def has_failed(self) -> bool:
        """Whether an update failed halfway."""
        return self._failure is not None

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Hold the lock to read. If an update failed halfway, raise its error instead."""
        with self._lock:
            if self._failure is not None:
                raise self._failure
            yield

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Hold the lock to update. An exception in the block makes every later read fail."""
        with _signals_deferred(), self._lock:
            try:
                yield
            except BaseException as failure:
                self._failure = failure
                raise


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Defer the Python handlers of SIGINT and SIGTERM until the block ends.

    A signal mask would not do: another thread would take the signal, and Python would still run the
    handler on this one.
    """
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
