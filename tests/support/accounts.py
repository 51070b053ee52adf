"""Unix accounts that exist only in a mount namespace of a test's own.

`run_with_accounts` runs a test file there, and runs this file as a script to set that up.
"""

import ctypes
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
UIDS = {"ana": 41001, "bo": 41002}
LAB = 41100  # a group of which only ana is a member
# A temporary folder that all accounts can enter, and that goes with the namespace.
PLACE = Path("/var/tmp")
_LIMITS = "@lab hard nofile 900\nana soft nofile 700\n"
_MS_BIND, _MS_REC = 0x1000, 0x4000


def run_with_accounts(path):
    """Run a file's tests with the accounts, on loopback alone, and fail with their report."""
    from benchmarks.support import loopback

    unshare = ["unshare", "--mount", "--propagation", "private"]
    if os.geteuid() or loopback.why_unavailable() or subprocess.call([*unshare, "true"]):
        pytest.skip("needs root, and the right to make mount and network namespaces")
    tests = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", str(path)]
    command = loopback.confined([*unshare, sys.executable, "-P", __file__, *tests])
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if run.returncode or " skipped" in run.stdout.splitlines()[-1]:
        pytest.fail(run.stdout + run.stderr, pytrace=False)


def _mount(source, target, kind=None, flags=0, options=None):
    words = [None if word is None else os.fsencode(word) for word in (source, target, kind)]
    if ctypes.CDLL(None, use_errno=True).mount(*words, ctypes.c_ulong(flags), options):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(target))


def _set_up():
    """Add the accounts, and let them reach Python and the source wherever those are installed."""
    needed = sorted({Path(path).resolve() for path in (sys.base_prefix, sys.prefix, ROOT)})
    opened = {path: os.open(path, os.O_PATH) for path in needed}
    _mount("tmpfs", PLACE, "tmpfs", options=b"mode=1777")
    for path in needed:
        for parent in reversed(path.parents):
            if parent.exists() and not parent.stat().st_mode & stat.S_IXOTH:
                _mount("tmpfs", parent, "tmpfs", options=b"mode=755")
    for path, descriptor in opened.items():
        if not path.exists():
            path.mkdir(parents=True)
            _mount(f"/proc/self/fd/{descriptor}", path, flags=_MS_BIND | _MS_REC)
    Path.home().mkdir(parents=True, exist_ok=True)
    passwd, group = "", f"lab:x:{LAB}:ana\n"
    for name, uid in UIDS.items():
        (home := PLACE / name).mkdir(mode=0o700)
        os.chown(home, uid, uid)
        passwd += f"{name}:x:{uid}:{uid}::{home}:/bin/sh\n"
        group += f"{name}:x:{uid}:\n"
    for name, lines in [("passwd", passwd), ("group", group), ("security/limits.conf", _LIMITS)]:
        original = Path("/etc", name)
        (copy := PLACE / original.name).write_text(original.read_text() + lines)
        _mount(copy, original, flags=_MS_BIND)


if __name__ == "__main__":
    if os.readlink("/proc/self/ns/mnt") == os.readlink(f"/proc/{os.getppid()}/ns/mnt"):
        sys.exit("this must run in a mount namespace of its own")
    os.umask(0o022)
    _set_up()
    os.execv(sys.argv[1], sys.argv[1:])
