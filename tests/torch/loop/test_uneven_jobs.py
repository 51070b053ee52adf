"""`Run` keeps its bits with idle workers, empty steps, several loops, a hang and a gang."""

import json
import sys

import pytest
from support import trainer, training, uneven_loop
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
