"""Finding a user's Unix account, and deciding whether jobs may run under it."""

import os
import pwd
import re
from contextlib import suppress
from pathlib import Path

from shoal.errors import JobRejected

_LOGIN_DEFS = Path("/etc/login.defs")
# Compiled here, or each supervisor would do it again.
_UID_MIN = re.compile(rb"\n[ \t]*UID_MIN[ \t]+(\d+)")
_DEFAULT_UID_MIN = 1000
# `nobody`, and the ids that mean "none" in 16 and 32 bits.
_NOT_PEOPLE = (65534, 65535, 2**32 - 2, 2**32 - 1)
_REMEDY = "Submit with a person's token, which `shoal tokens add USER` makes"


class NoAccount(JobRejected):
    """A user has no Unix account on this machine."""


def account_of(user: str) -> pwd.struct_passwd:
    """Return the account under which a user's jobs run here. Raises JobRejected if none may."""
    try:
        account = pwd.getpwnam(user)
    except (KeyError, ValueError):
        raise NoAccount(
            f"run_as_user is on, and {user!r} has no Unix account on {os.uname().nodename}. "
            "Ask an admin for one of that name"
        ) from None
    uid = account.pw_uid
    if uid == 0:
        raise JobRejected(f"run_as_user is on, and no job may run as root. {_REMEDY}")
    if uid < _first_uid() or uid in _NOT_PEOPLE:
        raise JobRejected(
            f"run_as_user is on, and {user!r} is a system account (uid {uid}), under which no job "
            f"may run. {_REMEDY}"
        )
    return account


def require_root() -> None:
    """Raise JobRejected unless this process, or an agent that it starts, can change accounts."""
    if os.geteuid() != 0:
        raise JobRejected(
            f"run_as_user is on, but the node's agent runs as uid {os.geteuid()} and not as root. "
            "Ask an admin to start shoal there as root, or to turn run_as_user off"
        )


def _first_uid() -> int:
    """Return the lowest uid that this machine gives to a person."""
    with suppress(OSError):
        if found := _UID_MIN.findall(b"\n" + _LOGIN_DEFS.read_bytes()):
            return int(found[-1])
    return _DEFAULT_UID_MIN
