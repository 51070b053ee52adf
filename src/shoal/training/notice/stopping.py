"""`shoal.should_stop()` and `shoal.requeue()`, in a job and outside one."""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, NoReturn

from shoal.protocol import environment
from shoal.training.notice.caller import NoticeClient
from shoal.training.notice.processes import is_loader_process, ranks_in_worker

_EXIT_CODE = 128 + signal.SIGTERM


class _Sigterm:
    """The notice outside a job: SIGTERM. A handler that was there before still runs."""

    def __init__(self) -> None:
        self._has_come = self._is_installed = False
        self._earlier: Callable[[int, FrameType | None], Any] | int | None = None

    def should_stop(self) -> bool:
        # Python lets only the main thread set a handler.
        if not self._is_installed and threading.current_thread() is threading.main_thread():
            self._earlier, self._is_installed = signal.getsignal(signal.SIGTERM), True
            signal.signal(signal.SIGTERM, self._handle)
        return self._has_come

    def disown(self) -> None:
        """Give a forked child the earlier handler back, so that its parent can end it."""
        if signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, self._earlier or signal.SIG_DFL)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._has_come = True
        if callable(self._earlier):
            self._earlier(number, frame)


_lock = threading.RLock()
_source: NoticeClient | _Sigterm | None = None
_is_helper = False  # a loader's process, or a fork of a caller: its calls are not a rank's steps


def should_stop() -> bool:
    """Return whether to save a checkpoint and call `requeue()`, because the job must stop.

    Every worker calls it once a step, and all ranks of a gang get True from the same call on.
    Outside a job it is false until the process gets SIGTERM.
    """
    global _is_helper
    if _source is None:
        _is_helper = _is_helper or is_loader_process()
        if _is_helper:
            return False
    return (_source or _open()).should_stop()


def requeue() -> NoReturn:
    """Exit with 143, and have the job queued again without spending a restart."""
    if environment.SECRET in os.environ and isinstance(source := _open(), NoticeClient):
        source.requeue()
    if threading.current_thread() is not threading.main_thread():
        # `SystemExit` would end only this thread.
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(_EXIT_CODE)
    raise SystemExit(_EXIT_CODE)


def _open() -> NoticeClient | _Sigterm:
    global _source
    with _lock:
        if _source is None:
            is_in_job = environment.SECRET in os.environ
            _source = NoticeClient(ranks_in_worker()) if is_in_job else _Sigterm()
        return _source


@atexit.register
def _finish() -> None:
    if isinstance(_source, NoticeClient):
        with suppress(SystemExit):  # it was given up, and is leaving anyway
            _source.finish()


def _after_fork() -> None:
    global _lock, _source, _is_helper
    _lock = threading.RLock()
    if _source is not None:
        _source.disown()
        _source, _is_helper = None, True


os.register_at_fork(after_in_child=_after_fork)
