"""The cluster that a part of the soak runs on, with small disks, stand-in GPUs and its own clock.

It needs namespaces of its own: it mounts file systems, and takes every process for the cluster's.
"""

import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from support.clock import SteppedClock
from support.cluster import Cluster
from support.stand_in_gpus import with_gpus

import shoal
from benchmarks.support.loopback import require_confinement
from shoal.controller.storage.database import open_database
from shoal.protocol.home import Home

NODE_CPUS = 4
NODE_GPUS = {"n0": 2, "n1": 1, "n2": 1}
_PORT = 7420
_POLICY = """
[queues.a]
capacity = {share}
usage_half_life = "1m"
[queues.b]
capacity = {rest}
[queues.owner]
capacity = 50
[preemption]
interval = "0.2s"
grace = "{grace}s"
total_per_round = 1
natural_termination_factor = 1
[retention]
finished_jobs = "forever"
"""


def config(share=25, grace=3):
    nodes = [
        f"[nodes.{name}]\ncpus = {NODE_CPUS}\ngpus = {gpus}\n" for name, gpus in NODE_GPUS.items()
    ]
    return _POLICY.format(share=share, rest=50 - share, grace=grace) + "".join(nodes)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _mount_small_disk(path):
    path.mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m,mode=700", "tmpfs", path], check=True)


class Patience:
    """A wait that stretches with the machine's load.

    It counts rounds, each of a second and of the start of a Python that imports NumPy.
    """

    def __init__(self, rounds):
        self._rounds = rounds
        self.renew()

    def renew(self):
        self._left, self._due = self._rounds, time.monotonic() + 10

    def is_spent(self):
        if time.monotonic() > self._due:
            subprocess.run([sys.executable, "-c", "import numpy"], check=True)
            self._left, self._due = self._left - 1, time.monotonic() + 1
        return self._left <= 0


class Testbed(Cluster):
    """A cluster whose controller and nodes each have a disk of their own."""

    def __init__(self, directory):
        require_confinement()
        self.clock = SteppedClock(directory)
        os.environ.update(self.clock.env)
        os.environ.update(with_gpus(directory), SOAK=str(directory))
        programs = [directory / "bin", Path(sys.executable).parent, os.environ["PATH"]]
        os.environ["PATH"] = os.pathsep.join(map(str, programs))
        super().__init__(directory, config(), ["--port", _PORT])
        self.disks = {"controller": self.home}
        self.disks |= {node: self.home / "nodes" / node for node in NODE_GPUS}
        _mount_small_disk(Path("/dev/shm"))
        _mount_small_disk(self.home)
        # A home that has nodes and no database counts as damaged.
        open_database(Home(self.home), durable=False).close()
        for node in NODE_GPUS:
            _mount_small_disk(self.disks[node])
        self.full, self.is_frozen = set(), False
        self._is_starting = False

    def launch(self):
        super().launch()
        self._is_starting = True

    def connect(self):
        self.address = f"http://127.0.0.1:{_PORT}"
        self.token = (self.home / "token").read_text().strip()
        self.client = shoal.Client(self.address, self.token)

    @property
    def answers(self):
        """Whether the controller has started, and is neither killed nor frozen."""
        if self._is_starting and "is up at" in self.log:
            self._is_starting = False
        return self.process.poll() is None and not (self._is_starting or self.is_frozen)

    def fill(self, disk):
        self.full.add(disk)
        with (self.disks[disk] / "ballast").open("wb", buffering=0) as ballast:
            for size in (1 << 20, 4096):
                with suppress(OSError):
                    while ballast.write(bytes(size)):
                        pass

    def free(self, disk):
        (self.disks[disk] / "ballast").unlink()
        self.full.remove(disk)

    def processes(self):
        """Return the live processes of the namespace, but for its init and this one."""
        everyone = [each for each in psutil.process_iter() if each.pid not in (1, os.getpid())]
        return list(filter(is_alive, everyone))

    def agent(self, node):
        found = (each for each in self.agents() if str(self.disks[node]) in each.info["cmdline"])
        return next(found, None)

    def open_files(self):
        """Return how many files each process has open, not counting the clients' connections."""
        counts = {}
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                clients = sum(each.laddr.port == _PORT for each in process.net_connections())
                name = " ".join(process.cmdline()[:5])
                counts.setdefault(name, []).append(process.num_fds() - clients)
        return counts

    def keep_home(self):
        """Copy the disks, which end with the namespace, to where they can be read afterwards."""
        with suppress(shutil.Error):
            shutil.copytree(self.home, self.directory / "home")
