"""Runs the soak with planted faults, in namespaces of its own."""

from pathlib import Path

import pytest
from support.confined import run_inside


@pytest.mark.long
@pytest.mark.timeout(900)
def test_the_soak_reports_planted_faults():
    run_inside(Path(__file__).with_name("inside_planted.py"), "--timeout", "400")
