"""Time empty jobs beside Slurm and HyperQueue: `python -m benchmarks.queue_peers`.

Each has one node with all of this machine's cores, and they take turns. Slurm is Debian's (packages
slurmctld, slurmd, slurm-client and munge), with its scheduling delays off and no accounting. It
gets the many jobs as one array, and HyperQueue as one job of many tasks: each one's quickest way.
shoal gets them both one by one and as an array, and syncs them to disk before it answers.
HyperQueue keeps no journal, since its Python package cannot turn one on.
"""

import argparse
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import product
from pathlib import Path

import shoal
from benchmarks.cluster import run_jobs, seconds
from benchmarks.controller import shoal_up
from benchmarks.support import loopback
from benchmarks.support.figures import print_figure, print_ratio, record

CORES = len(os.sched_getaffinity(0))
SLURM_CONF = """
ClusterName=bench
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
CommunicationParameters=NoAddrCache
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
SlurmdParameters=config_overrides
MaxArraySize=100001
MaxJobCount=200000
NodeName={host} NodeAddr=127.0.0.1 CPUs={cores}
PartitionName=all Nodes=ALL Default=YES
"""


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--trials", type=int, default=3)
    options = parser.parse_args(argv)
    loopback.enter()
    os.environ["PATH"] += ":/usr/sbin"
    with ExitStack() as running:
        client = running.enter_context(shoal_up()).client
        sides: dict[str, Callable[[int], None]] = {
            "shoal": partial(run_jobs, client),
            "shoal array": partial(_run_array, client),
        }
        sides["HyperQueue"] = running.enter_context(_hyperqueue())
        if shutil.which("slurmctld") and shutil.which("munged"):
            sides["Slurm"] = running.enter_context(_slurm())
        else:
            print(absence := "not run: install slurmctld, slurmd, slurm-client and munge")
            record(row=["Slurm", absence, ""])
        turns = [{side: seconds(partial(run, 1)) for side, run in sides.items()} for _ in range(10)]
        times: dict[str, list[float]] = {side: [] for side in sides}
        for trial in range(options.trials):
            for side, run in sides.items():
                if side != "Slurm" or trial == 0:  # it takes minutes
                    times[side].append(seconds(partial(run, options.jobs)))
    for side in sides:
        print_figure(f"`true` to finished, ms: {side}", [1e3 * turn[side] for turn in turns[1:]])
        rates = [options.jobs / each for each in times[side]]
        print_figure(f"{options.jobs:,} such jobs, finished a second: {side}", rates)
    for side, peer in product(list(sides)[:2], list(sides)[2:]):
        ours = times[side][: len(times[peer])]
        print_ratio(f"time for them all: {side} / {peer}", ours, times[peer], below=1)


def _run_array(client: shoal.Client, count: int) -> None:
    ended = client.wait(client.submit(["true"], array=f"1-{count}"))
    if ended.state != "succeeded":
        sys.exit(f"array {ended.id} {ended.state}: {ended.reason}")


@contextmanager
def _hyperqueue() -> Iterator[Callable[[int], None]]:
    from hyperqueue import Job
    from hyperqueue.cluster import LocalCluster, WorkerConfig

    def run(count: int, is_checked: bool = False) -> None:
        job = Job()
        for _ in range(count):
            job.program(["true"], stdout=None, stderr=None)
        submitted = client.submit(job)
        # HyperQueue's wait polls once a second, so poll `forget`, which fails until the job ends.
        while not is_checked:
            with suppress(Exception):
                client.forget(submitted)
                return
            time.sleep(0.002)
        client.wait_for_jobs([submitted])  # it raises if a task fails

    node = WorkerConfig(cores=CORES)
    with tempfile.TemporaryDirectory() as directory, LocalCluster(directory, node) as cluster:
        client = cluster.client()
        run(10, is_checked=True)
        yield run


@contextmanager
def _slurm() -> Iterator[Callable[[int], None]]:
    def listed(*command: str) -> list[str]:
        asked = subprocess.run([*command, "--noheader"], capture_output=True, text=True)
        return asked.stdout.split()

    def run(count: int) -> None:
        if count == 1:
            subprocess.run(["srun", "--quiet", "true"], check=True)
            return
        array = ["sbatch", "--quiet", f"--array=1-{count}", "--output=/dev/null", "--wrap=true"]
        subprocess.run(array, check=True)
        while listed("squeue", "--format=%T"):
            time.sleep(0.2)
        if (states := set(listed("squeue", "--states=all", "--format=%T"))) != {"COMPLETED"}:
            sys.exit(f"Slurm's jobs ended as {states}")

    with tempfile.TemporaryDirectory() as directory, ExitStack() as daemons:
        conf, key = Path(directory, "slurm.conf"), Path(directory, "munge.key")
        conf.write_text(
            SLURM_CONF.format(host=socket.gethostname(), directory=directory, cores=CORES)
        )
        key.touch(0o600)
        key.write_bytes(os.urandom(128))
        os.environ["SLURM_CONF"] = str(conf)
        # Slurm asks glibc for the families that are configured, and 127.0.0.1 does not count.
        subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
        files = {
            "socket": "munge.socket",
            "key-file": "munge.key",
            "pid-file": "p",
            "seed-file": "s",
        }
        munge = [
            "munged",
            "--foreground",
            "--force",
            *(f"--{k}={directory}/{v}" for k, v in files.items()),
        ]
        log = daemons.enter_context(Path(directory, "log").open("w"))
        for command in munge, ["slurmctld", "-D"], ["slurmd", "-D"]:
            daemons.callback(subprocess.Popen(command, stdout=log, stderr=log).kill)
            time.sleep(1)
        deadline = time.monotonic() + 30
        while listed("sinfo", "--format=%T") != ["idle"]:
            if time.monotonic() > deadline:
                sys.exit(f"Slurm did not start:\n{Path(directory, 'log').read_text()[-3000:]}")
            time.sleep(0.2)
        yield run


if __name__ == "__main__":
    main(sys.argv[1:])
