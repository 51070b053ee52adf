"""Comparing today's output with a release's. A later release may add, but not drop or change."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from support.cli import TIMEOUT, clean_environment

HERE = Path(__file__).parent


def read_lines(name):
    """The values in a fixture that has one JSON value on each line."""
    return [json.loads(line) for line in (HERE / name).read_text().splitlines()]


def resume(script, checkpoint, directory, *args):
    """Run a script in a directory that holds a checkpoint, and require that it succeeds.

    A checkpoint belongs to a process's first call of `iterate` or `train`, so it needs a new one.
    """
    shutil.copy(HERE / checkpoint, directory / "call-0.safetensors")
    options = {"cwd": directory, "env": clean_environment(directory), "timeout": TIMEOUT}
    subprocess.run([sys.executable, HERE / script, *args], check=True, **options)


def losses(released, today, path=""):
    """A sentence for each key or value of `released` that `today` lacks or has changed."""
    if isinstance(released, dict) and isinstance(today, dict):
        found = [f"{path}/{key} is gone" for key in released if key not in today]
        pairs = [(key, value, today[key]) for key, value in released.items() if key in today]
    elif isinstance(released, list) and isinstance(today, list) and len(released) == len(today):
        found, pairs = [], zip(range(len(today)), released, today, strict=True)
    else:
        return [] if released == today else [f"{path} was {released!r}, and is {today!r}"]
    return found + [loss for key, old, new in pairs for loss in losses(old, new, f"{path}/{key}")]
