"""A lock that keeps checkpoints from reading the training state while it is updated in place."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from shoal.training.replica import NoSnapshot

# A signal that comes again within this time is taken for the same one, passed on by a launcher.
_SAME_SIGNAL_SECONDS = 0.5


class StateLock:
    """A lock on the training state, which can also defer SIGINT and SIGTERM during an update.

    A signal handler runs on the updating thread, so it would otherwise find nothing to save.
    """

    def __init__(self, *, defers_signals: bool) -> None:
        self.flaw: str | None = None  # why the state can never be read again
        self._lock = threading.RLock()
        self._defers_signals = defers_signals
        self._change: ExitStack | None = None

    @property
    def is_changing(self) -> bool:
        return self._change is not None

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Hold the lock to read, or raise `NoSnapshot` if the state is not of a finished step."""
        with self._lock:
            if self.flaw is not None or self.is_changing:
                raise NoSnapshot(self.flaw or "the step was half applied")
            yield

    def begin_change(self) -> None:
        if self._change is None:
            with ExitStack() as change:
                if self._defers_signals:
                    change.enter_context(_signals_deferred())
                change.enter_context(self._lock)
                self._change = change.pop_all()

    def end_change(self, *, is_whole: bool = True) -> None:
        """Release the lock, and handle any deferred signal. Unless `is_whole`, reads then fail."""
        change, self._change = self._change, None
        if change is not None:
            if not is_whole:
                self.flaw = self.flaw or "the step was half applied"
            change.close()

    @contextmanager
    def changing(self) -> Iterator[None]:
        self.begin_change()
        try:
            yield
        except BaseException:
            self.end_change(is_whole=False)
            raise
        self.end_change()


@contextmanager
def intercepting(number: int, intercept: Callable[[Callable[[], Any]], Any]) -> Iterator[None]:
    """Inside the block, give `intercept` a function that runs a signal's Python handler.

    Nothing is done if the signal has none, or outside the main thread.
    """
    handler = signal.getsignal(number)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def ours(number: int, frame: Any) -> None:
        intercept(lambda: handler(number, frame))

    signal.signal(number, ours)
    try:
        yield
    finally:
        if signal.getsignal(number) is ours:
            signal.signal(number, handler)


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Defer the Python handlers of SIGINT and SIGTERM until the block ends, or they come again.

    A signal mask would not do: another thread would take the signal, and Python would still run the
    handler on this one.
    """
    deferred: list[tuple[float, Callable[[], Any]]] = []

    def defer(handle: Callable[[], Any]) -> None:
        if deferred and time.monotonic() > deferred[0][0] + _SAME_SIGNAL_SECONDS:
            handle()
        else:
            deferred.append((time.monotonic(), handle))

    with intercepting(signal.SIGINT, defer), intercepting(signal.SIGTERM, defer):
        yield
    for _, handle in deferred:
        handle()
