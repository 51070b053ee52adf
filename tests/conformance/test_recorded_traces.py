"""Replays of production traces with `shoal simulate`.

The tests add up each trace's work themselves, without shoal's trace readers, and compare it with
the simulated usage.
"""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TRACES = ROOT.parent / "shared" / "cases" / "traces"

pytestmark = pytest.mark.skipif(not TRACES.exists(), reason=f"{TRACES} is absent")


def replay(name, config, *flags):
    command = ["simulate", TRACES / name, "--config", config, "--json", *flags]
    return json.loads(subprocess.check_output([sys.executable, "-m", "shoal", *command]))


def rows(name):
    return list(csv.DictReader((TRACES / name).read_text().splitlines()))


def resource_seconds(found, capacity):
    """Return the CPU- or GPU-seconds that a replay reports as used, for approximate comparison."""
    return pytest.approx(found["utilization"] * capacity * found["span_s"])


def test_seth(tmp_path):
    (tmp_path / "seth.toml").write_text("[nodes.n]\ncpus = 2\ncount = 120")
    found = replay("hpc2n-seth.swf", tmp_path / "seth.toml")
    assert (found["jobs"], found["completed"], found["skipped"]) == (3145, 3145, 25)
    lines = map(str.split, (TRACES / "hpc2n-seth.swf").read_text().splitlines())
    jobs = [fields for fields in lines if fields and fields[0].isdigit()]
    assert sum(max(0, int(job[3])) * int(job[4]) for job in jobs) == resource_seconds(found, 240)


def test_microsofts_under_borrowing_with_kills():
    found = replay("itp-cluster02.csv", ROOT / "examples/simulate/borrowing.toml")
    assert (found["jobs"], found["completed"], found["skipped"]) == (5778, 5778, 0)
    assert found["lost_gpu_hours"] > 0
    work = sum(int(job["duration"]) * int(job["num_gpu"]) for job in rows("itp-cluster02.csv"))
    assert work + found["lost_gpu_hours"] * 3600 == resource_seconds(found, 128)


def test_alibabas_on_its_own_nodes(tmp_path):
    (tmp_path / "empty.toml").touch()
    nodes = ["--nodes", TRACES / "alibaba-2023-nodes.csv"]
    found = replay("alibaba-2023-pods.csv", tmp_path / "empty.toml", *nodes)
    assert (found["completed"], found["skipped"], found["max_wait_s"]) == (7255, 897, 0)
    pods = [pod for pod in rows("alibaba-2023-pods.csv") if pod["scheduled_time"]]
    times = [int(pod["deletion_time"]) - int(pod["scheduled_time"]) for pod in pods]
    work = sum(time * int(pod["num_gpu"]) for time, pod in zip(times, pods, strict=True))
    assert work == resource_seconds(found, 6212)
