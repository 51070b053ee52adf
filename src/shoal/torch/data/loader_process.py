"""What a loader process does first, so that it neither acts for its worker nor outlives it."""

import multiprocessing
import os
import signal
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

from shoal.node.processes import die_with

_forking = threading.local()


@cache
def sockets_of_script() -> frozenset[int]:
    """Return the inodes of the sockets that were open at the first call, before any loop began."""
    return frozenset(_sockets().values())


@contextmanager
def forking_loaders() -> Iterator[None]:
    """Treat each process that this thread forks in the block as a loader process."""
    _forking.parent = os.getpid()
    try:
        yield
    finally:
        _forking.parent = None


def follow_parent() -> None:
    """Leave it to the parent to end this process, however it was started.

    A signal to the whole job must not end it first: torch would raise an error in the parent, in
    the middle of its last checkpoint.
    """
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _ignore)
    threading.Thread(target=_exit_after_parent, name="shoal-parent", daemon=True).start()


def _exit_after_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(0)


def _after_fork() -> None:
    parent, _forking.parent = getattr(_forking, "parent", None), None
    if parent is None:
        return
    die_with(parent)
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, _ignore)
    # A copy of a socket would keep a peer from seeing that the worker has closed it. Each number
    # stays taken, since an object that is collected later still closes it.
    with open(os.devnull, "rb") as nothing:
        for descriptor, inode in _sockets().items():
            if inode not in sockets_of_script():
                os.dup2(nothing.fileno(), descriptor, inheritable=False)


def _sockets() -> dict[int, int]:
    """Return the inode of each open socket, by its descriptor."""
    found = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                found[descriptor] = status.st_ino
    return found


def _ignore(*_: object) -> None:
    """A handler that does nothing. `SIG_IGN` would pass on to programs that a data set runs."""


os.register_at_fork(after_in_child=_after_fork)
