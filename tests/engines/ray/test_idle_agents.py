"""Runs the tests of idle agents under `--autoscaling`, in a network namespace with no route out."""

from pathlib import Path

import pytest
from support.confined import run_inside


@pytest.mark.ray
@pytest.mark.long
@pytest.mark.timeout(900)
def test_idle_agents_leave_and_return():
    run_inside(Path(__file__).with_name("inside_idle.py"))
