"""`shoal.should_stop()` and `shoal.requeue()`, in a job and outside one."""

import atexit
import os
import signal
import sys
import threading
from contextlib import suppress
from typing import NoReturn

from shoal.protocol import environment
from shoal.training.metrics import recording
from shoal.training.notice.caller import NoticeClient
from shoal.training.notice.processes import is_loader_process, ranks_in_step, ranks_in_worker
from shoal.training.notice.sigterm import SigtermFlag

_EXIT_CODE = 128 + signal.SIGTERM


class _Sigterm:
    """The source of notice outside a job. It takes SIGTERM over at its first call."""

    def __init__(self) -> None:
        self._flag: SigtermFlag | None = None

    def should_stop(self) -> bool:
        if self._flag is None and (flag := SigtermFlag()).install():
            self._flag = flag
        return self._flag is not None and self._flag.is_set

    def disown(self) -> None:
        """Give a forked child the earlier handler back, so that its parent can end it."""
        if self._flag is not None and self._flag.is_installed():
            self._flag.restore()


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
    recording.flush()  # first, since a launcher ends all of its processes once one has left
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
            _source = NoticeClient(ranks_in_worker(), ranks_in_step()) if is_in_job else _Sigterm()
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
