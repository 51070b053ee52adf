"""Starting a private `shoal up` cluster for a benchmark, and stopping it afterwards."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

import shoal


@dataclass
class RunningCluster:
    """A running cluster: a client for it, the controller's pid, and its SHOAL_HOME."""

    client: shoal.Client
    pid: int
    home: Path
    address: str


@contextmanager
def shoal_up(
    config: str = "", *flags: str, home: Path | None = None, source: Path | None = None
) -> Iterator[RunningCluster]:
    """Run a cluster. With `source`, its processes import shoal from that directory."""
    imports = {"PYTHONPATH": str(source)} if source else {}
    with tempfile.TemporaryDirectory() as directory:
        home, config_file = home or Path(directory, "home"), Path(directory, "cluster.toml")
        config_file.write_text(config)
        command = [sys.executable, "-m", "shoal", "up", "--port", "0", "--config", config_file]
        with subprocess.Popen(
            [*command, *flags],
            env=os.environ | {"SHOAL_HOME": str(home)} | imports,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                address = process.stdout.readline().split()[-1]
                with shoal.Client(address, (home / "token").read_text()) as client:
                    yield RunningCluster(client, process.pid, home, address)
                    for job in client.jobs(history=0):
                        client.cancel(job.id)
                        client.wait(job.id)
            finally:
                process.send_signal(signal.SIGTERM)


def cpu_seconds(controller: int) -> float:
    """Return the CPU time of a controller and all under it, with the children that have ended."""
    root, total = psutil.Process(controller), 0.0
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.Error, OSError):
            # A process's CPU clock is exact, where /proc rounds each process to a tick.
            total += time.clock_gettime(~process.pid << 3 | 2) + sum(process.cpu_times()[2:4])
    return total
