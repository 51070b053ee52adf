"""Finding the part of the cgroup hierarchy that an agent may manage, and moving into it.

shoal never helps itself to one, even as root: systemd has delegated it, or SHOAL_CGROUP names it.
"""

import errno
import os
import pwd
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from shoal.errors import Unavailable
from shoal.node.cgroups.cgroup import Cgroup
from shoal.protocol.environment import CGROUP

MOUNT = Path("/sys/fs/cgroup")
_CONTROLLERS = ("memory", "cpu", "pids")
_DAEMONS = "daemons"
_SYSTEMD_TIMEOUT = 5.0
_MAX_SWEEPS = 20


class NotAsked(Unavailable):
    """Nobody has set up cgroups for this agent, which is no fault."""


def find(setting: str, scope: str) -> Cgroup:
    """Return the subtree that SHOAL_CGROUP's value `setting` means. `scope` names a new one.

    Raises NotAsked if none was set up, and Unavailable, with the remedy, if it cannot be had.
    """
    if setting == "off":
        raise NotAsked(f"{CGROUP} is off")
    if setting.startswith("/"):
        return _named(Path(os.path.realpath(setting)))
    if setting not in ("", "systemd"):
        raise Unavailable(f"{CGROUP} is {setting!r}. Set it to systemd, off or a cgroup's path")
    if not (MOUNT / "cgroup.controllers").exists():
        raise (Unavailable if setting else NotAsked)(f"{MOUNT} is not cgroup v2")
    return _new_scope(scope) if setting else _delegated()


def enter(subtree: Cgroup) -> list[str]:
    """Move this process into a leaf of the subtree, and return the controllers that workers get."""
    controllers = [name for name in _CONTROLLERS if name in subtree.words("cgroup.controllers")]
    if "memory" not in controllers:
        raise Unavailable(_lacks_memory(subtree.path.parent))
    daemons = subtree.child(_DAEMONS)
    daemons.add(os.getpid())
    # The kernel allows limits only below a cgroup that has no process of its own.
    for _ in range(_MAX_SWEEPS):
        for pid in subtree.pids():
            daemons.add(pid)
        try:
            subtree.enable(controllers)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            time.sleep(0.01)  # one has forked meanwhile, or is exiting
        else:
            return controllers
    raise Unavailable(f"{subtree.path} has processes that cannot be moved. Name an empty cgroup")


def _own() -> Path:
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    return MOUNT / next((line[4:] for line in lines if line.startswith("0::/")), "")


def _delegated() -> Cgroup:
    own = _own()
    unit = Cgroup(own.parent if own.name == _DAEMONS else own)
    # A container's cgroup is delegated too, but to the container's first process.
    if unit.path != MOUNT and 1 not in unit.pids():
        for mark in ("user.delegate", "trusted.delegate"):
            with suppress(OSError):
                if os.getxattr(unit.path, mark) == b"1":
                    return unit
    raise NotAsked("no cgroup is delegated to shoal")


def _named(path: Path) -> Cgroup:
    nearest = path if path.exists() else path.parent
    if not (nearest / "cgroup.controllers").exists():
        raise Unavailable(f"{CGROUP} is {path}, but {nearest} is not a cgroup of version 2")
    if not path.exists():
        if "memory" not in Cgroup(nearest).words("cgroup.subtree_control"):
            raise Unavailable(_lacks_memory(nearest))
        return Cgroup(nearest).child(path.name)
    if not (path / "cgroup.type").exists():
        raise Unavailable(f"{CGROUP} is the root of all cgroups. Name one below, as {path}/shoal")
    return Cgroup(path)


def _lacks_memory(parent: Path) -> str:
    return f"the memory controller is missing. Add it to {parent}/cgroup.subtree_control"


def _new_scope(name: str) -> Cgroup:
    """Have systemd move this process into a new, delegated scope, which ends once it is empty."""
    uid = os.geteuid()
    properties = [
        ["PIDs", "au", "1", str(os.getpid())],
        ["Delegate", "b", "true"],
        ["TasksMax", "t", str(2**64 - 1)],  # each worker has a limit of its own
        ["CollectMode", "s", "inactive-or-failed"],
    ]
    command = ["busctl", "--user" if uid else "--system", "call", "org.freedesktop.systemd1"]
    command += ["/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager"]
    command += ["StartTransientUnit", "ssa(sv)a(sa(sv))", name, "fail", str(len(properties))]
    command += [word for each in properties for word in each] + ["0"]
    deadline = time.monotonic() + _SYSTEMD_TIMEOUT
    try:
        done = subprocess.run(
            command,
            env={"XDG_RUNTIME_DIR": f"/run/user/{uid}", **os.environ},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_SYSTEMD_TIMEOUT,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        problem = "it did not answer" if not isinstance(error, OSError) else str(error)
    else:
        # systemd answers before it has moved the process.
        while done.returncode == 0 and _own().name != name and time.monotonic() < deadline:
            time.sleep(0.01)
        if (own := _own()).name == name:
            return Cgroup(own)
        problem = " ".join(done.stderr.split()) or "it did not move the agent"
    remedy = f"Set {CGROUP} to a cgroup's path"
    if uid:
        with suppress(KeyError):
            remedy = f"Run: sudo loginctl enable-linger {pwd.getpwuid(uid).pw_name}"
    raise Unavailable(f"systemd gave shoal no scope ({problem}). {remedy}")
