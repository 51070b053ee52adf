"""The resource limits that limits.conf(5) gives an account when it logs in."""

import grp
import resource
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from pwd import struct_passwd

_DIRECTORY = Path("/etc/security")
# Each item's resource, and the size of the unit in which the file gives it.
_ITEMS = {
    "as": (resource.RLIMIT_AS, 1024),
    "core": (resource.RLIMIT_CORE, 1024),
    "cpu": (resource.RLIMIT_CPU, 60),
    "data": (resource.RLIMIT_DATA, 1024),
    "fsize": (resource.RLIMIT_FSIZE, 1024),
    "memlock": (resource.RLIMIT_MEMLOCK, 1024),
    "msgqueue": (resource.RLIMIT_MSGQUEUE, 1),
    "nofile": (resource.RLIMIT_NOFILE, 1),
    "nproc": (resource.RLIMIT_NPROC, 1),
    "rtprio": (resource.RLIMIT_RTPRIO, 1),
    "sigpending": (resource.RLIMIT_SIGPENDING, 1),
    "stack": (resource.RLIMIT_STACK, 1024),
}
_KINDS = {"soft": ["soft"], "hard": ["hard"], "-": ["soft", "hard"]}
_UNLIMITED = 2**63 - 1
_FOR_ALL, _FOR_GROUP, _FOR_USER = range(3)


def limits_of(
    account: struct_passwd, groups: Collection[int], directory: Path = _DIRECTORY
) -> dict[int, tuple[int, int]]:
    """Return the soft and hard limit of each resource that is set for an account.

    A line for the user wins over one for a group, and that over `*`. Among equals the last wins.
    What no line sets stays as this process has it.
    """
    ranked = []
    for domain, kind, item, value in _lines(directory):
        rank = _rank(domain, account, groups) if item in _ITEMS and kind in _KINDS else None
        if rank is not None and (amount := _amount(value, item)) is not None:
            ranked += [(rank, _ITEMS[item][0], each, amount) for each in _KINDS[kind]]
    chosen: dict[int, dict[str, int]] = {}
    for _, number, kind, amount in sorted(ranked, key=lambda line: line[0]):
        chosen.setdefault(number, {})[kind] = amount
    return {number: _over_current(number, given) for number, given in chosen.items()}


def _lines(directory: Path) -> Iterator[tuple[str, str, str, str]]:
    paths = [directory / "limits.conf"]
    with suppress(OSError):  # `glob` would compile its pattern in each supervisor
        paths += sorted(
            each for each in (directory / "limits.d").iterdir() if each.suffix == ".conf"
        )
    for path in paths:
        with suppress(OSError):
            for line in path.read_text("utf-8", "replace").splitlines():
                if len(words := line.partition("#")[0].split()) >= 4:
                    yield words[0], words[1].lower(), words[2].lower(), words[3].lower()


def _rank(domain: str, account: struct_passwd, groups: Collection[int]) -> int | None:
    """Return how closely a line's domain names an account, or None if it does not."""
    if domain == "*":
        return _FOR_ALL
    is_group, name = domain.startswith("@"), domain.removeprefix("@")
    low, colon, high = name.partition(":")
    matches = False
    with suppress(KeyError, ValueError):
        if not colon:
            matches = grp.getgrnam(name).gr_gid in groups if is_group else name == account.pw_name
        elif not low:
            matches = int(high) in (groups if is_group else [account.pw_uid])
        else:
            own = account.pw_gid if is_group else account.pw_uid
            matches = int(low) <= own <= int(high or own)
    return (_FOR_GROUP if is_group else _FOR_USER) if matches else None


def _amount(value: str, item: str) -> int | None:
    if value in ("unlimited", "infinity", "-1"):
        if item == "nofile":  # the kernel takes no more than this
            return int(Path("/proc/sys/fs/nr_open").read_text())
        return _UNLIMITED
    return min(int(value) * _ITEMS[item][1], _UNLIMITED) if value.isdecimal() else None


def _over_current(number: int, given: dict[str, int]) -> tuple[int, int]:
    soft, hard = (_UNLIMITED if each < 0 else each for each in resource.getrlimit(number))
    hard = given.get("hard", hard)
    soft = min(given.get("soft", soft), hard)
    return (
        resource.RLIM_INFINITY if soft == _UNLIMITED else soft,
        resource.RLIM_INFINITY if hard == _UNLIMITED else hard,
    )
