import importlib.util
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def program():
    """The command for one of the scripts in ranks/. They import torch; the tests need not."""
    if importlib.util.find_spec("torch") is None:
        pytest.skip("torch is not installed")
    return lambda name: [sys.executable, str(Path(__file__).parent / "ranks" / f"{name}.py")]
