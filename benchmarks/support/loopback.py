"""Run a command in a network namespace that has only loopback: `python loopback.py COMMAND...`.

Some programs that shoal is compared with always listen on every interface, and a Ray head queries
the cloud metadata addresses. Every process that the command starts in the namespace ends with it.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1


def confined(command: list[str]) -> list[str]:
    """Return a command line that runs `command` in a new loopback-only namespace."""
    as_root = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    namespaces = ["--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    return ["unshare", *as_root, *namespaces, sys.executable, __file__, "--inside", *command]


def why_unavailable() -> str | None:
    """Return why this machine cannot make the namespace, or None if it can."""
    try:
        trial = subprocess.run(confined(["true"]), capture_output=True, text=True)
    except FileNotFoundError:
        return "unshare is not installed"
    return (trial.stderr.strip() or "unshare failed") if trial.returncode else None


def enter() -> None:
    """Run this program again from its start, in a namespace, unless it is in one already."""
    if "CONFINED_HOME" not in os.environ:
        if obstacle := why_unavailable():
            sys.exit(f"this needs a network namespace, and cannot make one: {obstacle}")
        os.execvp("unshare", confined([sys.executable, *sys.orig_argv[1:]]))
    require_confinement()


def mpiexec(ranks: int) -> list[str]:
    """Return the command prefix that starts `ranks` processes with MPICH's launcher.

    The launcher listens on every interface, so this raises outside a loopback-only namespace.
    """
    require_confinement()
    program = Path(sys.executable).with_name("mpiexec")
    if not program.exists():
        sys.exit("mpiexec is missing. Install the peers: pip install -e '.[bench]'")
    return [str(program), "-launcher", "fork", "-iface", "lo", "-n", str(ranks)]


def require_confinement() -> None:
    """Raise unless this process is in a loopback-only namespace.

    Call this before starting a program that listens on every interface.
    """
    if [name for _, name in socket.if_nameindex()] != ["lo"] or "CONFINED_HOME" not in os.environ:
        raise RuntimeError(f"this runs only under `python {__file__} COMMAND...`")


def _run_as_init(command: list[str]) -> int:
    """Run `command` as the namespace's init process, reaping orphans, and return its status."""
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    # A short path, since Ray puts its sockets deep inside.
    with tempfile.TemporaryDirectory(prefix="", dir="/tmp", ignore_cleanup_errors=True) as home:
        # With this file, Ray does not ask which cloud it is on.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
        directories = dict.fromkeys(["HOME", "CONFINED_HOME", "RAY_TMPDIR", "TMPDIR"], home)
        quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        child = os.posix_spawnp(command[0], command, os.environ | directories | quiet)
        while (ended := os.wait())[0] != child:
            pass  # an orphan
        return abs(os.waitstatus_to_exitcode(ended[1]))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--inside"]:
        sys.exit(_run_as_init(sys.argv[2:]))
    os.execvp("unshare", confined(sys.argv[1:]))
