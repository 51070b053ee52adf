"""The choice of which of a worker's processes get a signal.

A signal goes down the process tree as far as the first program that handles it. That program's own
children, such as a data loader's processes, are its own affair until it has exited, or does
nothing but wait for them.
"""

import os
import signal
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from shoal.node import processes

# A shell's trap does not run while a command does, so a signal always goes on below a shell.
_SHELLS = frozenset(
    ["sh", "ash", "dash", "bash", "zsh", "ksh", "ksh93", "mksh", "csh", "tcsh", "fish"]
)
# These would pass a signal to a whole process group, and they end when their program does.
_GROUP_LAUNCHERS = frozenset(
    ["timeout", "torchrun", "torch.distributed.run", "torch.distributed.launch"]
)
# The longest that a program is kept waiting while its wrapper runs a trap, or dies.
_WRAPPER_TIMEOUT = 0.5
_POLL_INTERVAL = 0.01
# After the programs that had SIGTERM exit, what is left gets one or two of these to end by itself.
ROUND_INTERVAL = 0.25
_FOR_ALL_PROCESSES = frozenset(
    signal.Signals[f"SIG{name}"] for name in ("INT", "QUIT", "TERM", "KILL", "STOP", "TSTP", "CONT")
)


@dataclass(frozen=True)
class _Target:
    """A process that a signal may be sent to."""

    process: psutil.Process
    parent: int
    is_wrapper: bool  # a shell that has started something
    handles: bool

    @property
    def is_main(self) -> bool:
        return self.handles and not self.is_wrapper


def signal_main(number: int, spare: Collection[int] = ()) -> None:
    """Send a signal to the main processes among this process's descendants.

    They are the programs that handle it. Failing those, it goes to the shells that trap it, and
    failing those too, to the outermost programs, on which it has its default effect.
    The children in `spare` get none, and neither does anything below them.
    """
    _signal_main_among(number, list(_targets(number, spare)))


def signal_tasks(number: int, servers: Collection[int]) -> None:
    """Send a signal to the tasks that these processes serve, each as if it were a worker.

    A signal that ends, stops or resumes a program goes to all of the task's processes.
    """
    tree = _Tree()
    for server in servers:
        if number in _FOR_ALL_PROCESSES:
            _send(number, tree.below(server))
        else:
            _signal_main_among(number, list(tree.targets(number, tree.children(server))))


def _signal_main_among(number: int, targets: list[_Target]) -> None:
    programs = [each.process for each in targets if not each.is_wrapper]
    _send(
        number,
        [each.process for each in targets if each.is_main]
        or [each.process for each in targets if each.handles]
        or [each for each in programs if not _is_below(each, programs)],
    )


class Termination:
    """The sending of SIGTERM to this process's descendants, in rounds and once to each."""

    def __init__(self, spare: Collection[int] = ()) -> None:
        self._spare = spare
        self.main_pids: set[int] = set()  # the programs of the first round that handle it
        self._original = set(psutil.Process().children(recursive=True))
        self._told: set[psutil.Process] = set()
        self._is_round_due = True
        self._awaited: list[psutil.Process] = []
        self._waiting: set[psutil.Process] = set()  # told, and then found waiting for a child

    def advance(self) -> float:
        """Send a round, if the one before it was over at the last call. Returns when to call."""
        if self._is_round_due:
            self.next_round()
        self._is_round_due = not self._is_round_due and self.is_round_over()
        return time.monotonic() + ROUND_INTERVAL

    def is_round_over(self) -> bool:
        """Return whether the programs that handle the signal, and have had it, are done with it."""
        return all(
            not each.is_running() or processes.has_exited(each.pid) or self._only_waits(each)
            for each in self._awaited
        )

    def next_round(self) -> None:
        """Send SIGTERM to the processes that it can now reach for the first time."""
        if not self.is_round_over():  # a program that seemed to wait has gone on
            return
        self._waiting.update(filter(self._only_waits, self._awaited))
        reached = _targets(signal.SIGTERM, self._spare, through=self._waiting)
        targets = [each for each in reached if self._is_due(each.process)]
        main = self._awaited = [each.process for each in targets if each.is_main]
        if not self._told:
            self.main_pids = {each.pid for each in main}
        self._told.update(each.process for each in targets)
        trapping = [each.process for each in targets if each.is_wrapper and each.handles]
        # A trap may pass the signal on. A stopped process takes that one and ours as one.
        paused = [each for each in main if _is_below(each, trapping)]
        _send(signal.SIGSTOP, paused)
        _wait_until(lambda: all(_is_paused(each) for each in paused))
        parents = {each.parent for each in targets if each.is_main}
        dying = [t.process for t in targets if t.process.pid in parents and not t.handles]
        # Parents come first, so that no script sees its command end and starts the next.
        _send(signal.SIGTERM, [each.process for each in targets if not each.is_main])
        # Until a dying parent has run, it could reap its program, and take the exit code with it.
        _wait_until(lambda: not any(map(_is_busy, dying)))
        _send(signal.SIGTERM, main)
        if paused:
            _wait_until(lambda: not any(self._is_in_trap(each) for each in trapping))
        # A stopped process could not use its grace. A new walk of the tree would miss one whose
        # parent dies of the signal meanwhile.
        if targets:
            _send(signal.SIGCONT, self._original | self._told)

    def _is_due(self, process: psutil.Process) -> bool:
        """Return False for a process that has had the signal, or was started in answer to it."""
        if process in self._told:
            return False
        return process in self._original or not _is_below(process, self._told)

    def _only_waits(self, process: psutil.Process) -> bool:
        """Return whether a program is blocked until a child ends, and has started none to save."""
        with suppress(psutil.Error, OSError):
            is_blocked = Path(f"/proc/{process.pid}/wchan").read_text() == "do_wait"
            return is_blocked and self._original.issuperset(process.children())
        return False

    def _is_in_trap(self, shell: psutil.Process) -> bool:
        with suppress(psutil.Error):
            return _is_busy(shell) or not self._original.issuperset(shell.children())
        return False


class _Tree:
    """This process's living descendants, as they were at one time."""

    def __init__(self) -> None:
        self._children: dict[int, list[psutil.Process]] = {}
        self._outputs: set[str | None] = set()
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if not processes.has_exited(process.pid):
                    self._children.setdefault(process.ppid(), []).append(process)
                    self._outputs |= {_pipe(process, 1), _pipe(process, 2)}
        self._outputs.discard(None)

    def children(self, pid: int) -> list[psutil.Process]:
        return list(self._children.get(pid, ()))

    def below(self, pid: int) -> list[psutil.Process]:
        found = self.children(pid)
        for process in found:
            found += self.children(process.pid)
        return found

    def targets(
        self, number: int, reached: list[psutil.Process], through: Collection[psutil.Process] = ()
    ) -> Iterator[_Target]:
        """Yield those of `reached` and below that a signal reaches, each before its children.

        It goes on below the programs in `through`, although they handle it.
        """
        for process in reached:
            below = self.children(process.pid)
            with suppress(psutil.Error, OSError):
                if below and _is_group_launcher(process):
                    reached += below
                    continue
                is_wrapper = bool(below) and _is_shell(process)
                target = _Target(process, process.ppid(), is_wrapper, _handles(process, number))
                if not target.is_main or process in through:
                    reached += below
                # The death of a filter such as `tee` would break the output of the program before.
                if target.handles or _pipe(process, 0) not in self._outputs:
                    yield target


def _targets(
    number: int, spare: Collection[int], through: Collection[psutil.Process] = ()
) -> Iterator[_Target]:
    """Yield the descendants that a signal reaches, but for the children in `spare` and theirs."""
    tree = _Tree()
    reached = [child for child in tree.children(os.getpid()) if child.pid not in spare]
    return tree.targets(number, reached, through)


def _handles(process: psutil.Process, number: int) -> bool:
    """Return whether a process has a handler for a signal, or blocks it, as `sigwait` needs."""
    lines = Path(f"/proc/{process.pid}/status").read_bytes().splitlines()
    masks = [line.split()[1] for line in lines if line.startswith((b"SigCgt:", b"SigBlk:"))]
    return any(int(mask, 16) >> (number - 1) & 1 for mask in masks)


def _is_shell(process: psutil.Process) -> bool:
    # A script that is run by its #! line has its own name, but the shell's command line.
    return any(os.path.basename(word) in _SHELLS for word in process.cmdline()[:1])


def _is_group_launcher(process: psutil.Process) -> bool:
    words = [os.path.basename(word) for word in process.cmdline()]
    if words and words[0].startswith("python"):
        words = [word for word in words[1:] if not word.startswith("-")]
    return not _GROUP_LAUNCHERS.isdisjoint(words[:1])


def _pipe(process: psutil.Process, descriptor: int) -> str | None:
    with suppress(OSError):
        if (name := os.readlink(f"/proc/{process.pid}/fd/{descriptor}")).startswith("pipe:"):
            return name
    return None


def _is_below(process: psutil.Process, others: Collection[psutil.Process]) -> bool:
    with suppress(psutil.Error):
        return any(parent in others for parent in process.parents())
    return False


def _is_busy(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
    return False


def _is_paused(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        states = [psutil.Process(thread.id).status() for thread in process.threads()]
        return all(state in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE) for state in states)
    return True


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _WRAPPER_TIMEOUT
    while not condition() and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL)


def _send(number: int, targets: Iterable[psutil.Process]) -> None:
    for process in targets:
        with suppress(psutil.Error):
            process.send_signal(number)
