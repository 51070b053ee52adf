"""`Run` gives bitwise identical results on real workers, through kills and preemption."""

import json
import os
import signal
import sys
from collections import Counter

import pytest
from support import run_loop, trainer, training
from support.cli import shoal_run, wait_until
from support.cluster import cluster_up
from support.run_loop import check_outcome

CONFIG = """
    [queues.owner]
    capacity = 100
    [queues.borrower]
    capacity = 0
    [preemption]
    interval = "0.1s"
    grace = "10m"
    [nodes.n]
    cpus = 3
"""


def command(settings):
    return [sys.executable, run_loop.__file__, json.dumps(settings)]


def repeated_batches(directory):
    entries = trainer.read_journal(directory, "batch")
    runs = Counter((e["step"], e["part"], e["partition"]) for e in entries)
    return {key for key, count in runs.items() if count > 1}


def test_two_workers_share_batches_and_evaluations(tmp_path):
    run = shoal_run("-n", "2:2", "--", *command({"epochs": 3}), cwd=tmp_path)
    assert run.code == 0, run
    results = check_outcome(tmp_path)
    assert [len(result["outcome"]["history"]) for result in results] == [9, 9]
    assert not repeated_batches(tmp_path)
    for what, each in ("batch", 30), ("validation", 9):
        counts = Counter(entry["worker"] for entry in trainer.read_journal(tmp_path, what))
        assert min(counts[0], counts[1]) >= each
    assert len(trainer.read_journal(tmp_path, "validation")) == 3 * 7


@pytest.mark.parametrize(
    ("workers", "faults"),
    [
        pytest.param(
            "2:4",
            [
                {"at": "batch", "step": 1, "part": 0, "worker": 3},
                {"at": "release", "step": 3, "part": 0},
                {"at": "map", "step": 5, "worker": 1},
                {"at": "checkpoint", "late": True},
            ],
            id="in a pass, half way out of a barrier, in an evaluation and in a checkpoint",
        ),
        pytest.param(
            "3:3",
            [
                {"at": "batch", "step": 1, "part": 1, "worker": 0},
                {"at": "barrier", "step": 4, "part": 1, "worker": 2},
                {"at": "release", "step": 5, "part": 2},
                {"at": "update", "step": 11, "worker": 0},
            ],
            id="with replacements that come in the middle of a step",
            marks=pytest.mark.long,
        ),
    ],
)
def test_workers_and_leaders_are_killed(tmp_path, workers, faults):
    settings = {"stop_at": 11, "faults": faults, "options": {"checkpoint_every": 0}, "pause": 0.02}
    flags = "-n", workers, "--max-restarts", 9
    run = shoal_run(*flags, "--", *command(settings), cwd=tmp_path, timeout=170)
    assert run.code == 0, run
    assert training.fired(tmp_path) == list(range(len(faults)))
    assert len(check_outcome(tmp_path)[0]["outcome"]["history"]) == 12
    # Only the dead worker's batch is run again, and none once any worker has the sum.
    first = faults[0]
    lost = {key for key in repeated_batches(tmp_path) if key[0] < 9}
    assert {key for key in lost if key[0] == 1} <= {(1, first["part"], p) for p in range(4)}
    assert 1 <= sum(key[0] == 1 for key in lost) <= 2
    assert not any(key[0] == 3 for key in lost)


@pytest.mark.long
def test_over_tcp_workers_are_killed_while_a_thread_sends_their_buckets(tmp_path):
    faults = [
        {"at": "bucket", "step": 3, "part": 0, "worker": 0},
        {"at": "batch", "step": 7, "part": 1, "worker": 2},
    ]
    flags, settings = (
        ("-n", "3:3", "--env", "SHOAL_TRANSPORT=tcp"),
        {"stop_at": 8, "faults": faults},
    )
    run = shoal_run(*flags, "--", *command(settings), cwd=tmp_path, timeout=170)
    assert run.code == 0, run
    assert training.fired(tmp_path) == [0, 1]
    check_outcome(tmp_path)
    assert {2, 3, 6, 7} <= {entry["step"] for entry in trainer.read_journal(tmp_path, "bucket")}
    batches = trainer.read_journal(tmp_path, "batch")
    lost = {
        (entry["step"], entry["part"], entry["partition"])
        for entry in batches
        for fault in faults
        if all(entry[key] == fault[key] for key in ("step", "part", "worker"))
        and entry["attempt"] == 0
    }
    assert repeated_batches(tmp_path) == lost != set()


def test_a_job_is_shrunk_suspended_resumed_and_regrown(tmp_path):
    with cluster_up(tmp_path, CONFIG) as cluster:
        settings = {"until_told": True, "pause": 0.1}
        job = cluster.submit(command(settings), queue="borrower", workers="2:3")

        def await_work(workers):
            status = cluster.client.status
            wait_until(lambda: [s.workers for s in status(job).workers_over_time[-1:]] == [workers])
            updates = len(trainer.read_journal(tmp_path, "update"))
            wait_until(
                lambda: len(trainer.read_journal(tmp_path, "update")) > updates + 3 * workers
            )

        await_work(3)
        first = cluster.submit("sleep 600", queue="owner", workers=1)
        await_work(2)
        second = cluster.submit("sleep 600", queue="owner", workers=2)
        cluster.await_running(second, 2)
        assert cluster.client.status(job).state == "queued"
        cluster.client.cancel(second)
        await_work(2)
        cluster.client.cancel(first)
        await_work(3)
        (tmp_path / "enough").touch()
        status = cluster.wait(job)
    assert status.state == "succeeded"
    assert [worker.failures for worker in status.workers] == [0] * 3
    assert status.rounds_repeated == len(repeated_batches(tmp_path)) == 0
    assert len(check_outcome(tmp_path)) == 3


def test_the_last_worker_finishes_a_half_applied_step_before_it_saves_and_leaves(tmp_path):
    faults = [{"at": "map", "step": 2, "worker": 1, "do": "pause"}]
    with cluster_up(tmp_path, CONFIG) as cluster:
        job = cluster.submit(
            command({"epochs": 2, "faults": faults}), queue="borrower", workers="2:2"
        )
        wait_until(lambda: training.fired(tmp_path))
        owner = cluster.submit("sleep 600", queue="owner", workers=3)
        wait_until(lambda: all(w.leaving for w in cluster.client.status(job).workers))
        os.kill(trainer.read_journal(tmp_path, "fault")[0]["pid"], signal.SIGKILL)
        cluster.await_running(owner, 3)
        assert [entry["steps"] for entry in trainer.read_journal(tmp_path, "saved")] == [3]
        cluster.client.cancel(owner)
        assert cluster.wait(job).state == "succeeded"
    check_outcome(tmp_path)
    assert not repeated_batches(tmp_path)


def test_all_are_killed_and_a_new_job_resumes(tmp_path):
    faults = [{"at": "update", "step": 7, "worker": w, "do": "kill together"} for w in (0, 1)]
    options = {"checkpoint": "saves", "checkpoint_every": 0}
    settings = {"epochs": 4, "faults": faults, "options": options, "pause": 0.05}
    flags = "--max-restarts", 0, "--", *command(settings)
    assert shoal_run("-n", "2:2", *flags, cwd=tmp_path).code != 0
    (tmp_path / "journal").unlink()
    run = shoal_run("-n", "1:1", *flags, cwd=tmp_path)
    assert run.code == 0, run
    assert 0 < trainer.read_journal(tmp_path, "update")[0]["step"] <= 7
    assert len(check_outcome(tmp_path)[0]["outcome"]["history"]) == 12
