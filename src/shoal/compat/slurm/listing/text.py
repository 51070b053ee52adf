"""Times, sizes and accounts, as Slurm prints them."""

import grp
import os
import pwd
import time
from functools import cache, lru_cache

from shoal.protocol.api import Amount

NULL = "(null)"
MIB = 1 << 20


def short_duration(seconds: float | None) -> str:
    """Return `M:SS`, `H:MM:SS` or `D-HH:MM:SS`, as `squeue` and `sinfo` do. None is no limit."""
    if seconds is None or seconds >= 86400:
        return duration(seconds)
    minutes, rest = divmod(max(0, int(seconds)), 60)
    return (
        f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"
    )


def duration(seconds: float | None) -> str:
    """Return `HH:MM:SS` or `D-HH:MM:SS`, as `sacct` and `scontrol` do. None is no limit."""
    if seconds is None:
        return "UNLIMITED"
    days, rest = divmod(max(0, int(seconds)), 86400)
    clock = f"{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"
    return f"{days}-{clock}" if days else clock


def moment(at: float | None, otherwise: str = "Unknown") -> str:
    """Return a Unix time as local time, in the form that SLURM_TIME_FORMAT asks for."""
    return otherwise if at is None else _moment(int(at), os.environ.get("SLURM_TIME_FORMAT", ""))


@lru_cache(maxsize=1024)
def _moment(at: int, form: str) -> str:
    local = time.localtime(at)
    if form == "relative":
        form = "%H:%M:%S" if local[:3] == time.localtime()[:3] else "%-d %b %H:%M"
    return time.strftime(form if "%" in form else "%Y-%m-%dT%H:%M:%S", local)


def size(count: int, unit: str = "") -> str:
    """Return a number of bytes in `unit`, or else in the largest unit from M up that is exact."""
    if not count:
        return "0"
    if unit:
        amount = count / 1024 ** ("KMGTP".index(unit) + 1)
        return f"{amount:.0f}{unit}" if amount.is_integer() else f"{amount:.2f}{unit}"
    whole, units = -(-count // MIB), "MGTP"
    while whole % 1024 == 0 and units[1:]:
        whole, units = whole // 1024, units[1:]
    return f"{whole}{units[0]}"


def tres(amount: Amount, nodes: int | None, unit: str = "") -> dict[str, str]:
    """Return an amount as trackable resources, in the order of `scontrol`."""
    found = {
        "cpu": amount.cpus and f"{amount.cpus:.0f}",
        "mem": amount.memory and size(amount.memory, unit),
        "node": nodes,
        "billing": amount.cpus and f"{amount.cpus:.0f}",
        "gres/gpu": amount.gpus,
    }
    return {name: str(value) for name, value in found.items() if value}


def pairs(values: dict[str, str]) -> str:
    return ",".join(f"{name}={value}" for name, value in values.items())


@cache
def account(user: str) -> tuple[str, str, str]:
    """Return a user's id, group and group id on this machine. Without one, each is the name."""
    try:
        entry = pwd.getpwnam(user)
        return str(entry.pw_uid), grp.getgrgid(entry.pw_gid).gr_name, str(entry.pw_gid)
    except KeyError:
        return user, user, user
