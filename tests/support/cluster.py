"""A real `shoal up` process for tests, with helpers that run `shoal` commands against it."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from textwrap import dedent

import psutil
from support.cli import TIMEOUT, clean_environment, wait_until

import shoal


class Cluster:
    """A controller process and its node agents, which a test can start, kill and send commands to.

    Commands run in `directory`, and find the controller through SHOAL_HOME.
    """

    def __init__(self, directory, config=None, flags=(), env=None):
        self.directory = Path(directory)
        self.env = clean_environment(directory, env)
        self.home = Path(self.env["SHOAL_HOME"])
        self.config_file = self.directory / "cluster.toml"
        self.flags = list(map(str, flags))
        self.process = None
        if config is not None:
            self.configure(config)
            self.flags += ["--config", str(self.config_file)]

    def configure(self, text):
        self.config_file.write_text(dedent(text))

    def launch(self):
        """Start a controller, without waiting for it to be ready."""
        self._log = Path(tempfile.mkstemp(prefix="up-", dir=self.directory)[1])
        with self._log.open("wb") as log:
            self.process = self.popen("up", "--port", 0, *self.flags, stdout=log, stderr=log)

    def start(self):
        self.launch()
        wait_until(lambda: "is up at" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        self.address = re.search(r"is up at (\S+)", self.log)[1]
        self.token = (self.home / "token").read_text().strip()
        self.client = shoal.Client(self.address, self.token)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        return self.process.wait(TIMEOUT)

    def restart(self):
        self.kill()
        self.start()

    @property
    def log(self):
        return self._log.read_text()

    def popen(self, *args, env=None, **options):
        return subprocess.Popen(
            [sys.executable, "-m", "shoal", *map(str, args)],
            cwd=self.directory,
            env=self.env | {name: str(value) for name, value in (env or {}).items()},
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            **options,
        )

    def shoal(self, *args, env=None, text=True):
        """Run a `shoal` command to its end, and return its CompletedProcess."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with self.popen(*args, env=env, text=text, **pipes) as process:
            try:
                output = process.communicate(timeout=TIMEOUT)
            finally:
                process.kill()
        return subprocess.CompletedProcess(args, process.returncode, *output)

    def ok(self, *args, **options):
        """Run a `shoal` command that must succeed, and return its stdout."""
        done = self.shoal(*args, **options)
        assert done.returncode == 0, done
        return done.stdout

    def refused(self, *args, **options):
        """Run a `shoal` command that must fail with a one-line error, and return that line."""
        done = self.shoal(*args, **options)
        assert done.returncode != 0, done
        assert len(done.stderr.splitlines()) == 1, done.stderr
        return done.stderr

    def json(self, *args):
        return json.loads(self.ok(*args, "--json"))

    def submit(self, command, *, client=None, **flags):
        """Submit a job through `shoal.Client`, which is quicker than the CLI, and return its id.

        `command` is a shell script or a list of arguments. It runs in the cluster's directory.
        """
        script = dedent(command) if isinstance(command, str) else 'exec "$@"'
        arguments = [] if isinstance(command, str) else list(map(str, command))
        shell = ["sh", "-c", f'cd "$0"\n{script}', self.directory, *arguments]
        return (client or self.client).submit(shell, **flags)

    def client_of(self, user):
        """Create a token for `user`, and return a client that uses it."""
        return shoal.Client(self.address, self.client.add_token(user))

    def wait(self, job):
        return self.client.wait(job, TIMEOUT)

    def events(self, job, kind):
        return [event for event in self.client.events(job) if event.type == kind]

    def running(self, job):
        return [worker for worker in self.client.status(job).workers if worker.state == "running"]

    def await_running(self, job, workers=1):
        return wait_until(lambda: len(found := self.running(job)) == workers and found)

    def agents(self):
        """Return this cluster's node agent processes, whichever controller started them."""
        return [
            process
            for process in psutil.process_iter(["cmdline"])
            if "shoal.node" in (words := process.info["cmdline"] or [])
            and any(word.startswith(f"{self.home}{os.sep}") for word in words)
        ]

    def close(self):
        if self.process is not None:
            self.kill()
        agents = self.agents()
        for agent in agents:
            with suppress(psutil.NoSuchProcess):
                agent.kill()
        shutil.rmtree(self.home, ignore_errors=True)


@contextmanager
def cluster_up(directory, config=None, flags=(), env=None):
    """Start a cluster and yield it. On exit, every process of it and of its jobs is ended."""
    cluster = Cluster(directory, config, flags, env)
    try:
        cluster.start()
        yield cluster
        assert "Traceback" not in cluster.log, cluster.log
    finally:
        cluster.close()


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
