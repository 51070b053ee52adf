"""The Unix accounts of the controller's machine, as the users of `shoal up --socket`."""

import functools
import grp
import os
import pwd
import time
from contextlib import suppress
from typing import NamedTuple

# Each request needs an answer, and a directory service may be slow to give one.
CACHE_SECONDS = 30


class UnixAccount(NamedTuple):
    name: str
    uid: int
    groups: tuple[str, ...]  # the primary one first


def find_account(key: int | str) -> UnixAccount | None:
    """Return the account with this uid or name, as it was up to `CACHE_SECONDS` ago."""
    try:
        return _look_up(key, time.monotonic() // CACHE_SECONDS)
    except (KeyError, ValueError):  # not cached, so a new account works at once
        return None


def forget_accounts() -> None:
    _look_up.cache_clear()


@functools.lru_cache(4096)
def _look_up(key: int | str, _period: float) -> UnixAccount:
    entry = pwd.getpwuid(key) if isinstance(key, int) else pwd.getpwnam(key)
    groups = []
    for gid in dict.fromkeys([entry.pw_gid, *os.getgrouplist(entry.pw_name, entry.pw_gid)]):
        with suppress(KeyError):  # a group without a name
            groups.append(grp.getgrgid(gid).gr_name)
    return UnixAccount(entry.pw_name, entry.pw_uid, tuple(groups))
