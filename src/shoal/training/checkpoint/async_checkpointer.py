"""Writes checkpoints in the background while training continues, and the last one at its end."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

from shoal.errors import CheckpointError
from shoal.training.context import UserFault
from shoal.training.given_up import is_given_up
from shoal.training.replica import Replica, Snapshot
from shoal.util.notices import warn

_SHORTEST_INTERVAL = 0.01
_LONGEST_WAIT = 3600.0


class CheckpointNotWritten(CheckpointError):
    """The last checkpoint of a call could not be written."""


def write_last(replica: Replica, write: Callable[[Snapshot], None]) -> None:
    """Write a checkpoint that no other will follow, or raise `CheckpointNotWritten`."""
    if replica.version is None or not replica.version.rounds:
        return
    snapshot = replica.snapshot()
    try:
        write(snapshot)
    except (OSError, CheckpointError) as error:
        raise CheckpointNotWritten(
            f"could not save iteration {snapshot.version.rounds}: {str(error).rstrip('.')}. "
            "A later run will not resume from it."
        ) from None


@contextmanager
def checkpoint_on_exit(replica: Replica, write: Callable[[Snapshot], None]) -> Iterator[None]:
    """Checkpoint the last finished iteration if an exception or SIGTERM ends the block.

    The process still dies of the signal. A script that handles SIGTERM itself keeps its handler.
    If the write fails, its error takes the exception's place: a script may well end with code 0 on
    a `SystemExit` or on an exception that it expects.
    """
    owner = os.getpid()

    def save() -> None:
        if os.getpid() == owner:  # a forked child inherits the handler, but must not save
            write_last(replica, write)

    def save_and_die(*_: object) -> None:
        try:
            save()
        except CheckpointNotWritten as error:
            warn(str(error))
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)

    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, save_and_die)
    try:
        yield
    except BaseException as error:
        try:
            if not isinstance(error, CheckpointNotWritten) and not is_given_up(error):
                save()
        except CheckpointNotWritten as failure:
            raise failure from (error.error if isinstance(error, UserFault) else error)
        raise
    finally:
        if is_main and signal.getsignal(signal.SIGTERM) is save_and_die:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


class AsyncCheckpointer:
    """A background thread that checkpoints the last finished iteration.

    It does so every `interval` seconds while `is_periodic` is set, and whenever it is asked to.
    """

    def __init__(self, replica: Replica, write: Callable[[Snapshot], None], interval: float):
        self.is_periodic = False
        self._replica = replica
        self._write = write
        self._interval = max(interval, _SHORTEST_INTERVAL)
        self._saved = 0
        self._has_warned = False
        self._is_urgent = self._is_closed = False
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="shoal-checkpointer", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        self._wake.set()
        self._thread.join()

    def save_soon(self) -> None:
        """Have the thread write a checkpoint at once, even if periodic checkpoints are off."""
        self._is_urgent = True
        self._wake.set()

    def save(self, *, is_last: bool = False) -> None:
        """Write a checkpoint on the calling thread, unless this iteration is already saved.

        A failed write only warns, since raising would lose the state in memory too. It warns once
        for a run of failures, and again if `is_last` says that this worker is about to leave.
        """
        with self._lock:
            version = self._replica.version
            if version is None or version.rounds <= self._saved:
                return
            try:
                snapshot = self._replica.snapshot()
                self._write(snapshot)
            except Exception as error:
                if is_given_up(error) or isinstance(error, UserFault):
                    return  # the training ends, and says why
                if is_last or not self._has_warned:
                    consequence = (
                        "A later run will not resume from it" if is_last else "Training goes on"
                    )
                    cause = str(error).rstrip(".") or type(error).__name__
                    warn(f"could not save iteration {version.rounds}: {cause}. {consequence}.")
                self._has_warned = True
            else:
                self._saved, self._has_warned = snapshot.version.rounds, False

    def _run(self) -> None:
        due = time.monotonic() + self._interval
        while not self._is_closed:
            self._wake.wait(min(due - time.monotonic(), _LONGEST_WAIT))
            self._wake.clear()
            is_urgent, self._is_urgent = self._is_urgent, False
            is_due = time.monotonic() >= due
            if not self._is_closed and (is_urgent or (is_due and self.is_periodic)):
                self.save()
            if is_due:
                due = time.monotonic() + self._interval
