"""The processes under each supervisor and their counters, read from /proc.

psutil reads every process of the machine to find one's descendants, which costs too much to repeat
for each worker. This table reads a process's ancestry once.
"""

import os
from collections.abc import Collection
from typing import NamedTuple

TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")

_Identity = tuple[int, int]  # a pid and a start time, since pids are used again


class Stat(NamedTuple):
    """A process's counters. Times are in ticks, and `resident` is in bytes."""

    pid: int
    parent: int
    started: int
    own_ticks: int
    reaped_ticks: int  # of the children that it has waited for, and theirs
    resident: int


def read_stat(pid: int) -> Stat | None:
    """Return a process's counters, or None if it is gone or hidden."""
    # The name comes first, and may hold any character.
    fields = _read(pid, "stat").rpartition(b")")[2].split(None, 22)
    if len(fields) < 22:
        return None
    own, reaped = int(fields[11]) + int(fields[12]), int(fields[13]) + int(fields[14])
    return Stat(pid, int(fields[1]), int(fields[19]), own, reaped, int(fields[21]) * _PAGE_BYTES)


def read_sizes(pid: int) -> tuple[int, int]:
    """Return a process's highest resident size so far, and its resident pages of mapped files."""
    lines = _read(pid, "status").splitlines()
    wanted = (line.split() for line in lines if line.startswith((b"VmHWM:", b"RssFile:")))
    sizes = {words[0]: int(words[1]) << 10 for words in wanted}
    return sizes.get(b"VmHWM:", 0), sizes.get(b"RssFile:", 0)


def _read(pid: int, name: str) -> bytes:
    try:
        descriptor = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
        try:
            return os.read(descriptor, 1 << 14)
        finally:
            os.close(descriptor)
    except OSError:
        return b""


class ProcessTable:
    """The ancestors of every process, as they were when it was first seen.

    An orphan stays under its supervisor, which is a subreaper, so that answer stays true.
    """

    def __init__(self) -> None:
        self._inodes: dict[str, int] = {}
        self._lineages: dict[int, tuple[_Identity, ...]] = {}  # each ends with the process itself

    def descendants(self, roots: Collection[Stat]) -> dict[int, list[int]]:
        """Return the pids under each of these processes, with ancestors before descendants."""
        self._refresh()
        found: dict[_Identity, list[int]] = {(root.pid, root.started): [] for root in roots}
        for lineage in sorted(self._lineages.values(), key=len):
            for ancestor in found.keys() & lineage[:-1]:
                found[ancestor].append(lineage[-1][0])
        return {pid: below for (pid, _), below in found.items()}

    def _refresh(self) -> None:
        with os.scandir("/proc") as entries:
            inodes = {entry.name: entry.inode() for entry in entries if entry.name.isdecimal()}
        # A pid that has gone to another process has another inode.
        for name, _ in self._inodes.items() - inodes.items():
            self._lineages.pop(int(name), None)
        for pid in set(map(int, inodes)) - self._lineages.keys():
            self._trace(pid, inodes)
        self._inodes = inodes

    def _trace(self, pid: int, listed: Collection[str]) -> None:
        """Record a process's ancestors. If one ends meanwhile, the next refresh tries again."""
        unknown: list[Stat] = []
        while pid and pid not in self._lineages:
            if str(pid) not in listed or (stat := read_stat(pid)) is None:
                child = read_stat(unknown[-1].pid) if unknown else None
                if child is None or child.parent != pid:
                    return
                break  # it is another user's, and /proc hides it
            unknown.append(stat)
            pid = stat.parent
        lineage = self._lineages.get(pid, ())
        for stat in reversed(unknown):
            lineage = self._lineages[stat.pid] = (*lineage, (stat.pid, stat.started))
