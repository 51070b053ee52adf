"""Errors that a restart would only repeat, such as a user's exception, fail the job at once."""

import sys

import pytest
from support.cli import shoal_run
from support.training import command, fired


@pytest.mark.parametrize(
    ("fault", "place"),
    [
        ({"at": "load", "partition": 5}, "load for partition 5"),
        ({"at": "map", "partition": 5, "iteration": 2}, "map for partition 5 in iteration 2"),
        ({"at": "update", "iteration": 2}, "update in iteration 2"),
    ],
)
def test_an_exception_fails_the_job_with_its_traceback(tmp_path, fault, place):
    run = shoal_run("-n", "1:2", *command({"faults": [fault | {"do": "raise"}]}), cwd=tmp_path)
    assert fired(tmp_path) == [0]
    assert run.code == 1
    assert run.count("worker_started") == 2
    assert (run.count("worker_failed"), run.count("job_failed")) == (1, 1)
    summary = run.stderr[run.stderr.index("job 1 failed") :]
    assert f"{place} raised ZeroDivisionError: planted" in summary
    assert 'raise ZeroDivisionError("planted")' in summary


def run_script(directory, value="0", partitions="2", reduce="'sum'"):
    script = (
        "import os, numpy as np, shoal\n"
        f"shoal.iterate(0, partitions={partitions}, load=int, map=lambda s, p: {value},"
        f" reduce={reduce}, update=lambda s, t: s, iterations=2)"
    )
    run = shoal_run("-n", "2:2", sys.executable, "-c", script, cwd=directory)
    assert run.code == 1
    assert run.count("worker_started") == 2
    return run.events[-1]["reason"]


def test_values_that_differ_between_workers_are_named(tmp_path):
    reason = run_script(tmp_path, value="np.zeros(3 + p, ['f4', 'i4'][p])")
    assert "float32 of shape (3,) for partition 0 but int32 of shape (4,) for partition 1" in reason


@pytest.mark.parametrize("sizes", [(3, 3000), (3000, 3), (3000, 3001)])
def test_values_are_named_even_if_their_sizes_take_different_ways(tmp_path, sizes):
    reason = run_script(tmp_path, value=f"np.zeros({sizes}[p])")
    assert f"({sizes[0]},) for partition 0 but float64 of shape ({sizes[1]},)" in reason


def test_workers_that_make_different_calls_are_named(tmp_path):
    reason = run_script(tmp_path, partitions="2 + int(os.environ['SHOAL_WORKER'])")
    assert "partitions=2, but worker 1 with partitions=3" in reason


def test_workers_that_reduce_differently_are_named(tmp_path):
    reason = run_script(tmp_path, reduce="['sum', 'max'][int(os.environ['SHOAL_WORKER'])]")
    assert "reduce='sum', but worker 1 with reduce='max'" in reason


def test_a_later_call_of_world_changes_the_timeout_only_if_it_gives_one(tmp_path):
    script = (
        "import time, shoal\n"
        "shoal.world(), shoal.world(timeout=0.25)\n"
        "time.sleep(600) if shoal.world().rank else shoal.world().barrier()"
    )
    run = shoal_run("-n", 2, sys.executable, "-c", script, cwd=tmp_path)
    assert "rank 0 waited 0.25 s for rank 1" in run.stderr
