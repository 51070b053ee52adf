"""Helpers that run the real `shoal run` as a user would, and read its output and events."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

TIMEOUT = 90.0


def wait_until(condition, timeout=TIMEOUT):
    """Poll `condition()` and return its first true value. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        time.sleep(0.01)
    return value


def clean_environment(cwd, extra=None):
    """Return this process's environment with a new SHOAL_HOME under `cwd`, plus `extra`.

    Variables that would affect shoal or its workers' thread counts are left out.
    """
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("SHOAL_") and not name.endswith("_NUM_THREADS")
    }
    home = tempfile.mkdtemp(prefix="home-", dir=cwd)
    return environment | {"SHOAL_HOME": home} | {k: str(v) for k, v in (extra or {}).items()}


class Run:
    """A `shoal run` process, whose output and events can be read while it runs."""

    def __init__(self, args, cwd, env, **popen):
        self._directory = Path(tempfile.mkdtemp(prefix="run-", dir=cwd))
        self._events = self._directory / "events"
        self._events.touch()
        with (
            (self._directory / "out").open("wb") as out,
            (self._directory / "err").open("wb") as err,
        ):
            self.process = subprocess.Popen(
                [sys.executable, "-m", "shoal", "run", "--events", self._events, *map(str, args)],
                cwd=cwd,
                env=clean_environment(self._directory, env),
                start_new_session=True,
                **{"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, **popen},
            )

    def __repr__(self):
        return f"<shoal run: code {self.code}\nstdout:\n{self.stdout}\nstderr:\n{self.stderr}>"

    @property
    def code(self):
        return self.process.poll()

    @property
    def stdout_bytes(self):
        return (self._directory / "out").read_bytes()

    @property
    def stdout(self):
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self):
        return (self._directory / "err").read_bytes().decode(errors="replace")

    @property
    def events(self):
        *whole_lines, _ = self._events.read_bytes().split(b"\n")
        return [json.loads(line) for line in whole_lines]

    def of_type(self, event_type):
        return [event for event in self.events if event["type"] == event_type]

    def count(self, event_type):
        return len(self.of_type(event_type))

    def press_ctrl_c(self):
        """Send SIGINT to the whole process group, as a terminal does on Ctrl-C."""
        os.killpg(self.process.pid, signal.SIGINT)

    def wait(self, timeout=TIMEOUT):
        try:
            self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"not over after {timeout} s: {self!r}") from None
        return self


@contextmanager
def shoal_running(*args, cwd, env=None, **popen):
    """Start `shoal run` in the background, and kill it on exit, which ends its workers too."""
    run = Run(args, cwd, env, **popen)
    try:
        yield run
    finally:
        run.process.kill()
        run.process.wait()


def shoal_run(*args, cwd, env=None, timeout=TIMEOUT):
    """Run `shoal run` to its end, and return the finished `Run`."""
    with shoal_running(*args, cwd=cwd, env=env) as run:
        return run.wait(timeout)
