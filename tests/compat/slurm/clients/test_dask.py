"""Runs the tests of dask-jobqueue, which need a network namespace."""

from pathlib import Path

import pytest
from support.confined import run_inside

PACKAGES = ["dask-jobqueue"]


@pytest.mark.long
@pytest.mark.timeout(400)
def test_dask_jobqueue():
    run_inside(Path(__file__).with_name("inside_dask.py"))
