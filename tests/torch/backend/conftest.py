"""Fixtures for the tests of the `torch.distributed` backend."""

import importlib.util
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def program():
    """A function that returns the command for a script in ranks/. Skips if torch is missing."""
    if importlib.util.find_spec("torch") is None:
        pytest.skip("torch is not installed")
    return lambda name: [sys.executable, str(Path(__file__).parent / "ranks" / f"{name}.py")]
