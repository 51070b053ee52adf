"""Scripts around a tiny `iterate` call, whose state counts the iterations."""

import subprocess
import sys
from textwrap import dedent

from support.cli import TIMEOUT, clean_environment

# `count` runs the call, and `stop_at` maps an iteration to what `update` raises there, once.
_PRELUDE = """
import errno, os, signal, sys, time
from pathlib import Path
import numpy as np
import shoal

WORKER = int(os.environ.get("SHOAL_WORKER", 0))
ATTEMPT = int(os.environ.get("SHOAL_RESTARTS", 0))
stop_at, updates = {}, []

def count(state=0, iterations=5, on_update=lambda: None, **options):
    def update(state, total):
        on_update()
        if (iteration := shoal.current().iteration) in stop_at:
            raise stop_at.pop(iteration)
        updates.append(iteration)
        return state + 1
    options = {"checkpoint": "saves", "partitions": 2} | options
    return shoal.iterate(
        state, load=int, map=lambda *_: 0, update=update, iterations=iterations, **options
    ).state

def wait_for(path):
    deadline = time.monotonic() + 120
    while not os.path.exists(path):
        assert time.monotonic() < deadline
        time.sleep(0.01)

def failing(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))
    return fail
"""


def script(*parts):
    return [sys.executable, "-c", "\n".join(map(dedent, (_PRELUDE, *parts)))]


def run_script(directory, *parts):
    options = {"env": clean_environment(directory), "capture_output": True, "text": True}
    return subprocess.run(script(*parts), cwd=directory, timeout=TIMEOUT, **options)


def output_of(directory, *parts):
    done = run_script(directory, *parts)
    assert done.returncode == 0, done.stderr
    return done.stdout
