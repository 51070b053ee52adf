"""Starting a private `shoal up` cluster for a benchmark, and stopping it afterwards."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import shoal


@dataclass
class RunningCluster:
    """A running cluster: a client for it, the controller's pid, and its SHOAL_HOME."""

    client: shoal.Client
    pid: int
    home: Path


@contextmanager
def shoal_up(config: str = "", *flags: str, home: Path | None = None) -> Iterator[RunningCluster]:
    with tempfile.TemporaryDirectory() as directory:
        home, config_file = home or Path(directory, "home"), Path(directory, "cluster.toml")
        config_file.write_text(config)
        command = [sys.executable, "-m", "shoal", "up", "--port", "0", "--config", config_file]
        with subprocess.Popen(
            [*command, *flags],
            env=os.environ | {"SHOAL_HOME": str(home)},
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                address = process.stdout.readline().split()[-1]
                with shoal.Client(address, (home / "token").read_text()) as client:
                    yield RunningCluster(client, process.pid, home)
                    for job in client.jobs(history=0):
                        client.cancel(job.id)
                        client.wait(job.id)
            finally:
                process.send_signal(signal.SIGTERM)
