"""Machines that join a test's cluster by the line that `shoal nodes invite` prints."""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from support.cli import TIMEOUT, wait_until


class Joiner:
    """A `shoal join` process. `there` is the prefix that runs a command on its host."""

    def __init__(self, cluster, line, *flags, there=(), env=None):
        self._log = Path(tempfile.mkstemp(prefix="join-", dir=cluster.directory)[1])
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*there, sys.executable, "-m", *shlex.split(line), *flags],
                cwd=cluster.directory,
                env=cluster.env | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def log(self):
        return self._log.read_text()

    def joined(self, times=1):
        """Wait until the node is up, and return its name."""
        wait_until(
            lambda: self.log.count("joined http") >= times or self.process.poll() is not None
        )
        assert self.process.poll() is None, self.log
        return self.log.rpartition(" as node ")[2].split()[0]

    def processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def stop(self):
        self.process.terminate()
        assert self.process.wait(TIMEOUT) == 0, self.log
        assert "Traceback" not in self.log


def bearing(marker):
    """Return the live processes with `marker` in their command lines."""
    return [
        process
        for process in psutil.process_iter(["cmdline"])
        if any(marker in word for word in process.info["cmdline"] or [])
    ]


def ray_processes():
    return bearing("site-packages/ray/") + bearing("ray::") + bearing("managed.daemon")
