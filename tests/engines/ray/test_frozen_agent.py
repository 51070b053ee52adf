"""Runs the tests of a full or frozen Ray node, in a network namespace with no route out."""

from pathlib import Path

import pytest
from support.confined import run_inside


@pytest.mark.ray
@pytest.mark.long
@pytest.mark.timeout(600)
def test_a_full_or_frozen_ray_node():
    run_inside(Path(__file__).with_name("inside_frozen.py"))
