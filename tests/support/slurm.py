"""A real cluster with Slurm's commands on PATH, and helpers that run them as a user would."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from textwrap import dedent

from support.cli import TIMEOUT
from support.cluster import cluster_up
from support.stand_in_gpus import with_gpus

TWO_NODES = """
[nodes.n1]
cpus = 4
memory = "8GiB"
gpus = 2

[nodes.n2]
cpus = 4
memory = "8GiB"
gpus = 2
"""


class Slurm:
    """A user's shell in `directory`, whose Slurm commands talk to `cluster`.

    Its `python` is that of the tests.
    """

    def __init__(self, cluster, directory):
        self.cluster = cluster
        self.directory = Path(directory)
        path = [cluster.directory / "bin", Path(sys.executable).parent, cluster.env["PATH"]]
        self.env = {
            name: value
            for name, value in cluster.env.items()
            if not name.startswith(("SLURM", "SBATCH_", "SALLOC_", "SQUEUE_", "SACCT_"))
        } | {"PATH": os.pathsep.join(map(str, path)), "PWD": str(directory)}

    @property
    def client(self):
        return self.cluster.client

    def write(self, name, text):
        """Write `text`, dedented and without leading blank lines, to a file. Return its path."""
        (path := self.directory / name).write_text(dedent(text).lstrip("\n"))
        return path

    def read(self, name):
        """Return the text of a file, or "" if it does not exist yet."""
        path = self.directory / name
        return path.read_text() if path.exists() else ""

    @contextmanager
    def popen(self, *args, env=None, **options):
        """Start a command, with pipes for its output. On exit, its process group is killed."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(
            list(map(str, args)),
            cwd=self.directory,
            env=self.env | {name: str(value) for name, value in (env or {}).items()},
            start_new_session=True,
            **{"text": True, **pipes, **options},
        ) as process:
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def run(self, *args, input=None, timeout=TIMEOUT, **options):
        """Run a command to its end, and return its CompletedProcess."""
        if input is not None:
            options["stdin"] = subprocess.PIPE
        with self.popen(*args, **options) as process:
            output = process.communicate(input, timeout)
        return subprocess.CompletedProcess(args, process.returncode, *output)

    def ok(self, *args, **options):
        """Run a command that must succeed, and return its stdout."""
        done = self.run(*args, **options)
        assert done.returncode == 0, f"{args}: {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done.stdout

    def refused(self, *args, **options):
        """Run a command that must fail without a traceback, and return its stderr."""
        done = self.run(*args, **options)
        assert done.returncode != 0, done
        assert "Traceback" not in done.stderr, done.stderr
        return done.stderr

    def sbatch(self, script, *flags, **options):
        """Submit `script`, dedented and under bash unless it has a shebang. Return the job's id."""
        script = dedent(script).lstrip("\n")
        if not script.startswith("#!"):
            script = f"#!/bin/bash\n{script}"
        printed = self.ok("sbatch", "--parsable", *flags, input=script, **options)
        return re.fullmatch(r"(\d+)\n", printed)[1]

    def wait(self, job):
        """Wait for a job's end, and return shoal's own status of it."""
        return self.cluster.wait(job)

    def output(self, job):
        """Wait for a job's end, and return the text of its default output file."""
        self.wait(job)
        return self.read(f"slurm-{job}.out")

    def cancel_all(self):
        """Cancel every job that has not ended, and wait until they have."""
        jobs = [job.id for job in self.client.jobs(history=0)]
        for job in jobs:
            self.client.cancel(job)
        for job in jobs:
            self.wait(job)


@contextmanager
def slurm_up(directory, config=TWO_NODES, flags=(), env=None):
    """Start a cluster that finds four stand-in GPUs, install the commands, and yield a `Slurm`."""
    with cluster_up(directory, config, flags, with_gpus(directory) | (env or {})) as cluster:
        cluster.ok("slurm", "install", directory / "bin")
        yield Slurm(cluster, directory)
