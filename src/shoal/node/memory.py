"""Measuring the memory that a worker uses, and how full its node is.

Pages of mapped files do not count, since the kernel can drop them. Shared memory does.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
# For cgroups v2 and v1: the files of the limit, the usage and its parts, and the parts' prefix.
_CGROUP_FILES = [
    ("memory.max", "memory.current", "memory.stat", ""),
    (
        "memory/memory.limit_in_bytes",
        "memory/memory.usage_in_bytes",
        "memory/memory.stat",
        "total_",
    ),
]


def used_by(pids: Iterable[int]) -> int:
    """Return the bytes that these processes use. A page that they share counts once."""
    return sum(map(_proportional_size, pids))


def used_above(limit: int, pids: list[int]) -> int | None:
    """Return the bytes that these processes use, or None if that is within `limit`."""
    # Resident size is cheap to read, and never too low.
    if sum(map(_resident_size, pids)) <= limit:
        return None
    return used if (used := used_by(pids)) > limit else None


def node_usage() -> tuple[int, int]:
    """Return the used and the total bytes of this machine, or of its container if that has less."""
    machine = psutil.virtual_memory()
    for limit_file, usage_file, stat_file, prefix in _CGROUP_FILES:
        with suppress(OSError, ValueError, KeyError):  # no such cgroup, or a limit of "max"
            if (limit := int((_CGROUP / limit_file).read_text())) < machine.total:
                stat = dict(map(str.split, (_CGROUP / stat_file).read_text().splitlines()))
                cache = sum(int(stat[f"{prefix}{kind}_file"]) for kind in ("active", "inactive"))
                return int((_CGROUP / usage_file).read_text()) - cache, limit
    return machine.total - machine.available, machine.total


def _resident_size(pid: int) -> int:
    sizes = _read_sizes(pid, "status")
    return sizes.get(b"VmRSS:", 0) - sizes.get(b"RssFile:", 0)


def _proportional_size(pid: int) -> int:
    """Return a process's share of the pages that it uses, or all of them if that is unknown.

    The share is hidden for a process that is not dumpable, and missing before Linux 5.3.
    """
    sizes = _read_sizes(pid, "smaps_rollup")
    if b"Pss_Anon:" not in sizes:
        return _resident_size(pid)
    return sizes[b"Pss_Anon:"] + sizes[b"Pss_Shmem:"]


def _read_sizes(pid: int, name: str) -> dict[bytes, int]:
    """Return the sizes in one of a process's files in /proc, or none if it cannot be read."""
    try:
        lines = Path(f"/proc/{pid}/{name}").read_bytes().splitlines()
    except OSError:
        return {}
    rows = (line.split() for line in lines if line.endswith(b" kB"))
    return {row[0]: int(row[1]) << 10 for row in rows if row[1].isdigit()}
