"""Run a command in a network namespace that has only loopback: `python loopback.py COMMAND...`.

Some peers listen on every interface and cannot be told otherwise, and a Ray head asks the cloud
metadata addresses where it is. Whatever the command starts in there ends with it.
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
    as_root = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    apart = ["--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    return ["unshare", *as_root, *apart, sys.executable, __file__, "--inside", *command]


def why_unavailable() -> str | None:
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
    """MPICH's launcher, which listens on every interface."""
    require_confinement()
    program = Path(sys.executable).with_name("mpiexec")
    if not program.exists():
        sys.exit("mpiexec is missing. Install the peers: pip install -e '.[bench]'")
    return [str(program), "-launcher", "fork", "-iface", "lo", "-n", str(ranks)]


def require_confinement() -> None:
    """Call this before starting any such peer."""
    if [name for _, name in socket.if_nameindex()] != ["lo"] or "CONFINED_HOME" not in os.environ:
        raise RuntimeError(f"this runs only under `python {__file__} COMMAND...`")


def _be_init(command: list[str]) -> int:
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    # A short path, since Ray puts its sockets deep inside.
    with tempfile.TemporaryDirectory(prefix="", dir="/tmp", ignore_cleanup_errors=True) as home:
        # With this file, Ray does not ask which cloud it is on.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
        folders = dict.fromkeys(["HOME", "CONFINED_HOME", "RAY_TMPDIR", "TMPDIR"], home)
        quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        child = os.posix_spawnp(command[0], command, os.environ | folders | quiet)
        while (ended := os.wait())[0] != child:
            pass  # an orphan
        return abs(os.waitstatus_to_exitcode(ended[1]))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--inside"]:
        sys.exit(_be_init(sys.argv[2:]))
    os.execvp("unshare", confined(sys.argv[1:]))
