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
from shoal.training.replica import NoSnapshot, Replica, Snapshot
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
    if name := replica.non_finite(snapshot):
        warn(_not_finite(snapshot, name))
        return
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
            try:
                write_last(replica, write)
            except NoSnapshot as error:
                warn(f"{error}, so the last checkpoint is left as it is.")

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
        self._is_urgent = self._is_closed = self._is_busy = False
        self._due = time.monotonic() + self._interval
        self._given: Snapshot | None = None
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

    def is_due(self) -> bool:
        """Return whether it is time for a periodic checkpoint."""
        return time.monotonic() >= self._due and not (self._is_urgent or self._is_busy)

    def save_soon(self, snapshot: Snapshot | None = None) -> None:
        """Have the thread write a checkpoint at once, of `snapshot` or of the latest state."""
        self._given, self._is_urgent = snapshot, True
        self._wake.set()

    def save(self, snapshot: Snapshot | None = None, *, is_last: bool = False) -> None:
        """Write a checkpoint on the calling thread, unless this iteration is already saved.

        A failed write only warns, since raising would lose the state in memory too. It warns once
        for a run of failures, and again if `is_last` says that this worker is about to leave.
        """
        with self._lock:
            self._due = time.monotonic() + self._interval
            version = self._replica.version if snapshot is None else snapshot.version
            if version is None or version.rounds <= self._saved:
                return
            try:
                snapshot = snapshot or self._replica.snapshot()
                if name := self._replica.non_finite(snapshot):
                    if not self._has_warned:
                        warn(_not_finite(snapshot, name))
                    self._has_warned = True
                    return
                self._write(snapshot)
            except NoSnapshot:
                self._due = 0.0  # so that the next step's end is saved
            except Exception as error:
                if is_given_up(error):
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
        while not self._is_closed:
            left = self._due - time.monotonic()
            self._wake.wait(min(left if left > 0 else self._interval, _LONGEST_WAIT))
            self._wake.clear()
            if not self._is_closed and (self._is_urgent or (self.is_periodic and self.is_due())):
                self._is_busy, self._is_urgent = True, False
                snapshot, self._given = self._given, None
                self.save(snapshot)
                del snapshot
                if self._due:  # the interval counts from the end of a slow write
                    self._due = time.monotonic() + self._interval
                self._is_busy = False


def _not_finite(snapshot: Snapshot, name: str) -> str:
    return (
        f"{name} is not finite after {snapshot.version.rounds} steps, so this state is not saved, "
        "and the last checkpoint is left as it is."
    )
