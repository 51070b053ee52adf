"""Run a command in a network namespace that has only loopback: `python loopback.py COMMAND...`.

Some peers listen on every interface and cannot be told otherwise.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys

_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1


def confined(command: list[str]) -> list[str]:
    as_root = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    return ["unshare", *as_root, "--net", sys.executable, __file__, "--inside", *command]


def why_unavailable() -> str | None:
    try:
        trial = subprocess.run(confined(["true"]), capture_output=True, text=True)
    except FileNotFoundError:
        return "unshare is not installed"
    return (trial.stderr.strip() or "unshare failed") if trial.returncode else None


def _raise_loopback() -> None:
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


if __name__ == "__main__":
    command = sys.argv[1:]
    if command[:1] == ["--inside"]:
        _raise_loopback()
        command = command[1:]
    else:
        command = confined(command)
    os.execvp(command[0], command)
