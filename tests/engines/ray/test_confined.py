"""Runs the Ray engine's tests, each file in a network namespace with no route out."""

import shutil
from pathlib import Path

import pytest
from support.confined import run_inside

pytestmark = [pytest.mark.ray, pytest.mark.timeout(600)]
NEEDS_IPROUTE = pytest.mark.skipif(
    not (shutil.which("ip") and shutil.which("nsenter")), reason="needs iproute2"
)


@pytest.fixture(autouse=True)
def token_authentication(monkeypatch):
    """The setting that the manual gives, since older Rays ask for no token without it."""
    monkeypatch.setenv("RAY_AUTH_MODE", "token")


def test_the_ray_engine():
    run_inside(Path(__file__).with_name("inside_ray.py"))


def test_joining_over_loopback():
    run_inside(Path(__file__).with_name("inside_join.py"), "-m", "not long")


@pytest.mark.long
def test_joined_machines_and_heads_that_come_and_go():
    run_inside(Path(__file__).with_name("inside_join.py"), "-m", "long")


@pytest.mark.long
@NEEDS_IPROUTE
def test_three_hosts_form_a_cluster_from_the_printed_line():
    run_inside(Path(__file__).with_name("inside_three_hosts.py"))


@pytest.mark.long
@NEEDS_IPROUTE
def test_hosts_joined_by_a_bridge():
    run_inside(Path(__file__).with_name("inside_bridge.py"))


@pytest.mark.long
@NEEDS_IPROUTE
def test_a_batch_job_on_two_hosts():
    run_inside(Path(__file__).with_name("inside_batch.py"))
