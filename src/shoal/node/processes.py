"""Tracking and killing a process tree, with the descendants that have daemonized."""

import ctypes
import fcntl
import os
import resource
import signal
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None, use_errno=True).prctl


def adopt_orphans() -> None:
    """Make this process the parent of any descendant whose own parent dies."""
    if _prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))) != 0:
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")


def die_with(parent: int) -> None:
    """Have the kernel kill this process when `parent` dies, for when nobody is left to do it."""
    _prctl(_PR_SET_PDEATHSIG, *map(ctypes.c_ulong, (signal.SIGKILL, 0, 0, 0)))
    if os.getppid() != parent:
        os.kill(os.getpid(), signal.SIGKILL)


class DeadMansSwitch:
    """A pipe by which the kernel kills a process group when this process dies, or on `close`.

    The closing of one end of a pipe signals the owner of the other. Unlike `die_with`, this needs
    no code in the child, which can therefore be started by vfork.
    """

    def __init__(self) -> None:
        self._ends = os.pipe()
        for end in self._ends:  # both, since either may be closed first
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def arm(self, group: int) -> None:
        """Name the group. The kernel does not mistake a later one with its number for it."""
        for end in self._ends:
            fcntl.fcntl(end, fcntl.F_SETOWN, -group)

    def close(self) -> None:
        for end in self._ends:
            os.close(end)


def watch_signals(*signals: signal.Signals) -> int:
    """Return a descriptor from which the numbers of these signals can be read as they arrive."""
    readable, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    for number in signals:
        signal.signal(number, lambda *_: None)
    return readable


def unwatch_signals(readable: int, *signals: signal.Signals) -> None:
    """Undo `watch_signals`, which returned `readable`."""
    for number in signals:
        signal.signal(number, signal.SIG_DFL)
    os.close(signal.set_wakeup_fd(-1))
    os.close(readable)


def reap(
    count: Callable[[resource.struct_rusage], None] = lambda _: None,
) -> Iterator[tuple[int, int]]:
    """Yield the pid and exit code (negative for a signal) of each child that has ended.

    `count` is given what each has used.
    """
    with suppress(ChildProcessError):
        while (ended := os.wait4(-1, os.WNOHANG))[0]:
            count(ended[2])
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def children() -> set[int]:
    return {child.pid for child in psutil.Process().children()}


def signal_descendants(number: int, spare: Collection[int] = ()) -> bool:
    """Signal all descendants but those under the children in `spare`. False if there are none."""
    chosen = [child for child in psutil.Process().children() if child.pid not in spare]
    targets = list(chosen)
    for child in chosen:
        with suppress(psutil.Error):
            targets += child.children(recursive=True)
    for process in targets:
        with suppress(psutil.Error):
            process.send_signal(number)
    return bool(targets)


def kill_descendants_with(variable: str, value: str) -> set[int]:
    """Kill the descendants in whose environment `variable` is `value`, and return their pids."""
    killed = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.environ().get(variable) == value:
                process.kill()
                killed.add(process.pid)
    return killed


def descendants(pid: int) -> list[int]:
    return [process.pid for process in _descendants(pid)]


def kill_descendants(pid: int) -> bool:
    """Send SIGKILL to all of a process's descendants. False if none of them was alive."""
    found = _descendants(pid)
    was_alive = not all(has_exited(process.pid) for process in found)
    for process in found:
        with suppress(psutil.Error):
            process.kill()
    return was_alive


def kill_tree(pid: int) -> None:
    """Send SIGKILL to a process's descendants, and then to the process."""
    kill_descendants(pid)
    with suppress(OSError):
        os.kill(pid, signal.SIGKILL)


def has_exited(pid: int) -> bool:
    try:
        process = psutil.Process(pid)
        # A process looks like a zombie as soon as its first thread has ended.
        return bool(process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1)
    except psutil.Error:
        return True


def running_module(module: str, directory: Path) -> list[int]:
    """Return the processes of `python -P -m MODULE DIRECTORY`, with their forks."""
    return [
        process.pid
        for process in psutil.process_iter(["cmdline"])
        if (process.info["cmdline"] or [])[2:5] == ["-m", module, str(directory)]
    ]


def _descendants(pid: int) -> list[psutil.Process]:
    try:
        return list(psutil.Process(pid).children(recursive=True))
    except psutil.Error:
        return []
