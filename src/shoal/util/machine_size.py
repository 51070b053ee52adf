"""The CPUs and memory that this process may use: the lesser of the host's and its cgroup's."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PROC = Path("/proc/self")


def usable_cpus(proc: Path = _PROC) -> float:
    """Return the number of CPUs, which a quota can make fractional. `proc` is /proc/self."""
    limits: list[float] = [len(os.sched_getaffinity(0))]
    for group in _cgroups("cpu", proc):
        version_1 = _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        match _numbers(group / "cpu.max") or version_1:
            case [quota, period] if quota > 0 and period > 0:
                limits.append(quota / period)
    return min(limits)


def usable_memory(proc: Path = _PROC) -> int:
    """Return the memory in bytes. `proc` is /proc/self."""
    import psutil

    limits: list[int] = [psutil.virtual_memory().total]
    for group in _cgroups("memory", proc):
        limits += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    return min(limit for limit in limits if limit > 0)


def _cgroups(controller: str, proc: Path) -> Iterator[Path]:
    """Yield the directories of this process's cgroups and their ancestors, in versions 1 and 2."""
    paths = {}
    for line in _read(proc / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _read(proc / "mountinfo").splitlines():
        mount, _, filesystem = (part.split(" ") for part in line.partition(" - "))
        kind, options = filesystem[0], filesystem[-1].split(",")
        if kind in paths and (kind == "cgroup2" or controller in options):
            # A container mounts only its own part of the tree.
            root, mount_point = map(_unescaped, mount[3:5])
            if paths[kind].is_relative_to(root) and ".." not in paths[kind].parts:
                below = paths[kind].relative_to(root)
                yield from (mount_point / group for group in [below, *below.parents])


def _unescaped(path: str) -> Path:
    """Return a path from mountinfo, which writes a space as an octal escape."""
    return Path(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path))


def _numbers(file: Path) -> list[int]:
    """Return the numbers in a cgroup's file, or none if it is missing or says "max"."""
    with suppress(ValueError):
        return [int(word) for word in _read(file).split()]
    return []


def _read(file: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(file.read_bytes())
    return ""
