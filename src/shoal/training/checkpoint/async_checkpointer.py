"""Saving in the background, while the rounds go on."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

from shoal.errors import ShoalError
from shoal.training.replica import Replica, Snapshot
from shoal.util.notices import warn

_SHORTEST_INTERVAL = 0.01
_LONGEST_WAIT = 3600.0


@contextmanager
def checkpoint_on_exit(replica: Replica, write: Callable[[Snapshot], None]) -> Iterator[None]:
    """Save the last finished round before an exception or SIGTERM ends the call.

    The process still dies of the signal. A script that handles SIGTERM itself keeps its handler.
    """
    owner = os.getpid()

    def save() -> None:
        if os.getpid() == owner:  # a forked child inherits the handler, but not the duty
            AsyncCheckpointer(replica, write, 0).save(is_last=True)

    def save_and_die(*_: object) -> None:
        try:
            save()
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)

    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, save_and_die)
    try:
        yield
    except BaseException:
        save()
        raise
    finally:
        if is_main and signal.getsignal(signal.SIGTERM) is save_and_die:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


class AsyncCheckpointer:
    """While `on_duty`, saves the last finished round every `interval` seconds."""

    def __init__(self, replica: Replica, write: Callable[[Snapshot], None], interval: float):
        self.on_duty = False
        self._replica = replica
        self._write = write
        self._interval = max(interval, _SHORTEST_INTERVAL)
        self._saved = 0
        self._has_warned = False
        self._is_urgent = self._is_closed = False
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="shoal-saver", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        self._wake.set()
        self._thread.join()

    def hurry(self) -> None:
        """Save now, in the background, on duty or not."""
        self._is_urgent = True
        self._wake.set()

    def save(self, *, is_last: bool = False) -> None:
        """A save that fails is no reason to lose the rounds in memory as well, so it only warns.

        It warns once for a run of failures, and again if no later save will make up for them.
        """
        with self._lock:
            stamp = self._replica.stamp
            if stamp is None or stamp.rounds <= self._saved:
                return
            snapshot = self._replica.snapshot()
            try:
                self._write(snapshot)
            except (OSError, ShoalError) as error:
                if is_last or not self._has_warned:
                    sequel = (
                        "A later run will not resume from it" if is_last else "Training goes on"
                    )
                    warn(f"could not save round {snapshot.stamp.rounds}: {error}. {sequel}.")
                self._has_warned = True
            else:
                self._saved, self._has_warned = snapshot.stamp.rounds, False

    def _run(self) -> None:
        due = time.monotonic() + self._interval
        while not self._is_closed:
            self._wake.wait(min(due - time.monotonic(), _LONGEST_WAIT))
            self._wake.clear()
            is_urgent, self._is_urgent = self._is_urgent, False
            is_due = time.monotonic() >= due
            if not self._is_closed and (is_urgent or (is_due and self.on_duty)):
                self.save()
            if is_due:
                due = time.monotonic() + self._interval
