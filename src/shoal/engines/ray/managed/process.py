"""Starting and stopping the daemon of one Ray node, and the files that it is given."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil
from msgspec import Struct

import shoal
from shoal.engines.ray.managed import IMPORT_PATH
from shoal.errors import Unavailable
from shoal.protocol.codec import decode, encode
from shoal.protocol.handshake import write_private
from shoal.protocol.joining import Machine, RayCredentials

DAEMON = "shoal.engines.ray.managed.daemon"

_START_TIMEOUT = 120.0
_STOP_TIMEOUT = 20.0
# A socket's path has at most 107 bytes, and Ray's own part of it takes up to 70.
_LONGEST_TEMPORARY = 20
_TLS_FILES = {
    "RAY_TLS_CA_CERT": "authority",
    "RAY_TLS_SERVER_CERT": "certificate",
    "RAY_TLS_SERVER_KEY": "key",
}


class NodeSettings(Struct, frozen=True, kw_only=True):
    """What a daemon starts: a node of the head at `head`, or the head of the SHOAL_HOME `home`."""

    name: str
    address: str
    label: str = ""
    head: tuple[str, int] | None = None
    home: str | None = None


class NodeDirectory:
    """The temporary directory of one run of a Ray node, which its daemon removes.

    Ray lets everyone write to its directories, and runs code from them. So they lie in `private`,
    which no other account can enter. Jobs of any account import shoal from `lib`.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.private = root / "p"
        self.ray = self.private / "r"
        self.lib = root / "lib"
        self.settings = self.private / "settings.json"
        self.port = self.private / "port"  # the head's, written once the node has started

    @classmethod
    def create(cls, settings: NodeSettings, credentials: RayCredentials) -> Self:
        parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
        parent = parent if len(os.fsencode(parent)) <= _LONGEST_TEMPORARY else "/tmp"
        made = cls(Path(tempfile.mkdtemp(prefix="shoal", dir=parent)).absolute())
        made.private.mkdir(mode=0o700)
        made.lib.mkdir(mode=0o700)
        (made.lib / "shoal").symlink_to(Path(shoal.__file__).parent)
        for public in (made.lib, made.root):
            public.chmod(0o755)
        write_private(made.settings, encode(settings))
        for name in ("token", *_TLS_FILES.values()):
            if text := getattr(credentials, name):
                write_private(made.private / name, text.encode())
        return made

    def environment(self) -> dict[str, str]:
        """Return this process's environment, changed so that Ray's processes use this node."""
        settings = decode(self.settings.read_bytes(), NodeSettings)
        replaced = ("RAY_ADDRESS", "RAY_AUTH_TOKEN", "RAY_REDIS_ADDRESS", *_TLS_FILES)
        has_tls = (self.private / "key").exists()
        return {
            **{name: value for name, value in os.environ.items() if name not in replaced},
            **{name: str(self.private / file) for name, file in _TLS_FILES.items() if has_tls},
            "RAY_USE_TLS": str(int(has_tls)),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(self.private / "token"),
            "RAY_USAGE_STATS_ENABLED": "0",
            # Unless this is 0, Ray replaces a loopback address with one on the network.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(int(settings.address != "127.0.0.1")),
            # Ray would start an idle process for each CPU, and shoal needs one in all.
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            IMPORT_PATH: str(self.lib),
        }


class RayNode:
    """A running daemon, which need not be a child of this process."""

    def __init__(self, directory: NodeDirectory, process: psutil.Process) -> None:
        self.directory, self._process = directory, process
        self.pid = process.pid

    @classmethod
    def start(cls, settings: NodeSettings, credentials: RayCredentials, log: Path) -> Self:
        """Start a daemon. That of a joined node ends when this process does, however it dies."""
        directory = NodeDirectory.create(settings, credentials)
        write_private(log, b"")
        with log.open("ab") as output:
            process = psutil.Popen(
                [sys.executable, "-m", DAEMON, str(directory.root)],
                env=directory.environment(),
                cwd="/",
                stdin=subprocess.PIPE if settings.head else subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        return cls(directory, process)

    @classmethod
    def find(cls, root: str, pid: int) -> Self | None:
        """Return the daemon that an earlier process started, if it still runs."""
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            # Any account can give a process that command line, and make that directory.
            if process.cmdline()[-2:] == [DAEMON, root] and process.uids().real == os.getuid():
                return cls(NodeDirectory(Path(root)), process)
        return None

    def is_running(self) -> bool:
        try:
            return self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    def await_start(self, log: Path, is_cancelled: Callable[[], bool] = lambda: False) -> int:
        """Wait until the node is in Ray, and return the head's port, or 0 if cancelled."""
        deadline = time.monotonic() + _START_TIMEOUT
        while not is_cancelled():
            with suppress(FileNotFoundError):
                return int(self.directory.port.read_text())
            if not self.is_running() or time.monotonic() > deadline:
                last = log.read_text(errors="replace").strip().rpartition("\n")[2][:300]
                cause = "it took too long" if self.is_running() else last or "it was killed"
                raise Unavailable(f"Ray did not start: {cause.rstrip('.')}. See {log}.")
            time.sleep(0.05)
        return 0

    def stop(self) -> None:
        """End the node and all of its processes, and wait for that."""
        with suppress(psutil.NoSuchProcess):
            self._process.send_signal(signal.SIGTERM)
            deadline = time.monotonic() + _STOP_TIMEOUT
            while self.is_running() and time.monotonic() < deadline:
                time.sleep(0.05)
            self._process.kill()  # Ray's processes die with it
        if isinstance(self._process, psutil.Popen):
            self._process.communicate()
        shutil.rmtree(self.directory.root, ignore_errors=True)


def stored_secret(path: Path) -> str:
    """Return the random text in a private file, which is made if it is missing."""
    with suppress(FileNotFoundError):
        if text := path.read_text(errors="replace").strip():
            return text
    write_private(path, (text := secrets.token_hex(32)).encode())
    return text


def this_machine(directory: Path) -> Machine:
    """Return this machine's identity, which is kept in `directory`."""
    return Machine(socket.gethostname(), stored_secret(directory / "machine"))
