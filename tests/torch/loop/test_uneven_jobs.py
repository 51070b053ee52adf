"""`Run` keeps its bits with idle workers, empty steps, several loops, slowness and a gang."""

import json
import sys

import pytest
from support import run_loop, trainer, training, uneven_loop
from support.cli import shoal_run

pytestmark = [pytest.mark.long, pytest.mark.timeout(300)]


def check_job(directory, workers, faults, **options):
    settings = {"faults": faults, "options": options}
    command = sys.executable, uneven_loop.__file__, json.dumps(settings)
    run = shoal_run("-n", workers, "--max-restarts", 5, "--", *command, cwd=directory, timeout=280)
    assert run.code == 0, run
    assert training.fired(directory) == list(range(len(faults)))
    outcomes = [entry["outcome"] for entry in trainer.read_journal(directory, "result")]
    assert outcomes == [uneven_loop.run({})] * int(workers[-1])
    return run


def test_more_workers_than_partitions_and_a_leader_that_comes_back_after_a_break(tmp_path):
    faults = [
        {"at": "between", "epoch": 1, "worker": 0},
        {"at": "batch", "step": 7, "worker": 0, "do": "pause"},
    ]
    run = check_job(tmp_path, "3:3", faults, round_timeout=3)
    assert "hung in the inner loop for partition 0 in iteration 7" in run.stderr


def test_a_gang_resumes_its_second_loop(tmp_path):
    check_job(tmp_path, "2", [{"at": "batch", "step": 5, "worker": 1}], checkpoint_every=0)


def test_a_slow_leader_gives_its_batches_away(tmp_path):
    command = sys.executable, run_loop.__file__, json.dumps({"epochs": 5, "slow_worker": 0})
    run = shoal_run("-n", "2:2", "--", *command, cwd=tmp_path, timeout=280)
    assert run.code == 0, run
    assert "worker 0 slows training down" in run.stderr
    run_loop.check_outcome(tmp_path)
