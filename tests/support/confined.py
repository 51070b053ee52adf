"""A runner for the test files named `inside_*.py`, which need a loopback-only network namespace."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.support import loopback


def run_inside(path, *flags):
    """Run a file's tests in a namespace of their own, and fail with their report."""
    if obstacle := loopback.why_unavailable():
        pytest.skip(f"cannot make a network namespace: {obstacle}")
    command = [sys.executable, "-m", "pytest", "-x", "-p", "no:cacheprovider", str(path), *flags]
    run = subprocess.run(
        loopback.confined(command), cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    if run.returncode or " skipped" in run.stdout.splitlines()[-1]:
        pytest.fail(run.stdout + run.stderr, pytrace=False)
