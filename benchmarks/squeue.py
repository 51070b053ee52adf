"""Time `squeue` and `sacct` over 10,000 waiting jobs: `python -m benchmarks.squeue`.

The jobs are first one array, and then single jobs. The peer is `shoal jobs` over the single jobs.
CPU time is the command's and the controller's together, and holds on a busy machine too.
"""

import argparse
import compileall
import os
import resource
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from msgspec.structs import replace

import shoal
from benchmarks.controller import RunningCluster, shoal_up
from benchmarks.support.figures import print_figure, print_ratio
from shoal.client.connection import ApiConnection
from shoal.client.remote import RemoteJobs
from shoal.compat.slurm.batch import launcher
from shoal.compat.slurm.install import install
from shoal.compat.slurm.submit import options
from shoal.compat.slurm.submit.request import read_request
from shoal.compat.slurm.submit.site import Site
from shoal.compat.slurm.submit.submission import describe_job
from shoal.compat.slurm.syntax import getopt

TARGET = 1.0
CONFIG = '[nodes.n1]\ncpus = 1\nmemory = "4GiB"\n'
FLAGS = ["--time=1:00:00", "--mem=1G", "--output=logs/%x-%j.out", "--ntasks=1"]
SHOAL = str(Path(sys.executable).with_name("shoal"))


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args(argv)
    count = arguments.jobs
    compileall.compile_dir(Path(shoal.__file__).parent, quiet=1)
    with shoal_up(CONFIG) as cluster:
        os.environ.pop("SHOAL_ADDRESS", None)
        os.environ["SHOAL_HOME"] = str(cluster.home)
        install(commands := cluster.home.with_name("bin"))
        connection = ApiConnection()
        request = read_request("sbatch", getopt.parse(FLAGS, options.flags_of("sbatch")).given)
        site, script = Site.fetch(connection), b"#!/bin/sh\ntrue\n"
        spec = describe_job(request, site, name="train", command=launcher.COMMAND, script=script)
        submit = RemoteJobs(connection).submit

        def measure(line: str, lines: int, **target: float) -> list[float]:
            name, *flags = line.split()
            command = [SHOAL if name == "shoal" else commands / name, *flags]
            trials = [_seconds(cluster, command, lines) for _ in range(arguments.rounds + 1)]
            wall, cpu = zip(*trials[1:], strict=True)
            print_figure(f"  {line}, s", wall, **target)
            print_figure("    CPU time, s", cpu)
            return list(wall)

        cluster.client.submit(["sleep", "3600"])  # it fills the node, so the others wait
        array = submit(replace(spec, array=f"1-{count}"))
        print(f"An array of {count:,} elements")
        measure("squeue", 2, below=TARGET)
        measure("squeue --array", count, below=TARGET)
        cluster.client.cancel(array)
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(submit, [spec] * count))
        print(f"{count:,} single jobs")
        ours = measure("squeue", count, below=TARGET)
        measure("sacct", count)
        print_ratio("  squeue, over shoal jobs", ours, measure("shoal jobs", count))
        cluster.client.cancel(name="train")
        print(f"{count:,} single jobs that have ended")
        measure("sacct", count)


def _seconds(cluster: RunningCluster, command: list[str | Path], lines: int) -> tuple[float, float]:
    """Return the wall time and the CPU time of a command that prints at least so many lines."""

    def cpu_time() -> float:
        commands = resource.getrusage(resource.RUSAGE_CHILDREN)
        return commands.ru_utime + commands.ru_stime + sum(controller.cpu_times()[:2])

    controller = psutil.Process(cluster.pid)
    start, cpu = time.perf_counter(), cpu_time()
    done = subprocess.run(command, capture_output=True, text=True)
    elapsed = time.perf_counter() - start, cpu_time() - cpu
    if done.returncode or done.stdout.count("\n") < lines:
        sys.exit(f"{command} printed too few lines: {done.stdout[:500]}{done.stderr}")
    return elapsed


if __name__ == "__main__":
    main(sys.argv[1:])
