"""The privileged code: how a node that runs as root takes on the account of a job's owner.

A supervisor calls `become` before it opens anything that its job names, and cannot go back. The
agent touches a job's workspace only inside `as_owner_of`.
"""

import ctypes
import encodings.idna  # noqa: F401  (sockets load it late, when the owner may not be able to)
import os
import resource
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from pwd import getpwuid, struct_passwd

from shoal.errors import Unavailable
from shoal.node.accounts import lookup, ulimits

_PR_SET_DUMPABLE = 4
_libc = ctypes.CDLL(None, use_errno=True)


def become(user: str, workspace: Path) -> struct_passwd:
    """Give `workspace` to a user, and take on their account, groups and limits for good.

    Only root may be able to change the folder that holds `workspace`. Raises ShoalError if no job
    may run under that account, or the change fails.
    """
    lookup.require_root()
    account = lookup.account_of(user)
    uid, gid = account.pw_uid, account.pw_gid
    try:
        groups = os.getgrouplist(account.pw_name, gid)
        if workspace.lstat().st_uid not in (0, uid):
            raise Unavailable(f"its folder {workspace} is another account's. Submit it again")
        os.chown(workspace, uid, gid, follow_symlinks=False)
        for number, limits in ulimits.limits_of(account, groups).items():
            with suppress(ValueError):  # in a container, even root may not raise a hard limit
                resource.setrlimit(number, limits)
        _close_ways_in()
        os.setgroups(groups)
        os.setresgid(gid, gid, gid)
        # This process has the agent's environment and the job's log open. The saved uid keeps
        # the user from tracing it until the flag does.
        os.setresuid(uid, uid, 0)
        if _libc.prctl(_PR_SET_DUMPABLE, *map(ctypes.c_ulong, (0, 0, 0, 0))) != 0:
            raise OSError(ctypes.get_errno(), "cannot forbid tracing")
        os.setresuid(uid, uid, uid)
    except OSError as error:
        raise Unavailable(
            f"its node's agent could not change to the account of {user}: {error.strerror}. "
            "The agent needs root's full rights, which a container or a service may withhold"
        ) from None
    with suppress(PermissionError):
        os.setuid(0)
        raise Unavailable("its node's agent keeps root's rights in any account. Unset SecureBits")
    os.environ["HOME"] = account.pw_dir
    return account


def warm_up() -> None:
    """Load the libraries with which `become` looks up an account. No answer is kept."""
    with suppress(KeyError, OSError):
        root = getpwuid(0)
        os.getgrouplist(root.pw_name, root.pw_gid)


@contextmanager
def as_owner_of(workspace: Path) -> Iterator[int | None]:
    """Give this thread only the rights over files of a workspace's owner, and yield their uid.

    If the workspace is this account's own, nothing changes and None is yielded.
    """
    if not is_anothers(workspace):
        yield None
        return
    found = workspace.lstat()
    try:
        # Unlike the other calls of their kind, these two change one thread alone.
        _libc.setfsgid(ctypes.c_uint(found.st_gid))
        _libc.setfsuid(ctypes.c_uint(found.st_uid))
        if _libc.setfsuid(-1) % 2**32 != found.st_uid:  # the only way to learn of a failure
            raise PermissionError(1, "the node's agent cannot act as the job's owner")
        yield found.st_uid
    finally:
        _libc.setfsuid(0)
        _libc.setfsgid(ctypes.c_uint(os.getegid()))


def is_anothers(workspace: Path) -> bool:
    """Return whether this process is root's, and a workspace has been given to a user."""
    with suppress(FileNotFoundError):
        return os.geteuid() == 0 and workspace.lstat().st_uid != 0
    return False


def _close_ways_in() -> None:
    """Keep a job from naming, as /proc/self/cwd or /dev/stderr, what root has left open here."""
    os.chdir("/")
    for descriptor in (1, 2):
        with suppress(OSError):
            if stat.S_ISREG(os.fstat(descriptor).st_mode):
                os.fchmod(descriptor, 0o600)
