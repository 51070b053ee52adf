"""`ElasticStrategy` gives the same bits, history and files on real workers, whichever die."""

import json
import os
import signal
import subprocess
import sys
from collections import Counter

import pytest
from support import lightning_fit, trainer, training
from support.cli import shoal_run, wait_until
from support.cluster import cluster_up

CONFIG = """
    [queues.owner]
    capacity = 100
    [queues.borrower]
    capacity = 0
    [preemption]
    interval = "0.1s"
    grace = "10m"
    [nodes.n]
    cpus = 2
"""


def command(settings):
    return [sys.executable, lightning_fit.__file__, json.dumps(settings)]


def check_outcome(directory, **settings):
    """Assert that the workers, their history and their files are as a single process's."""
    results = trainer.read_journal(directory, "result")
    expected, _ = lightning_fit.run(settings, directory / "alone")
    assert [result["outcome"] for result in results] == [expected] * len(results)
    assert sum(result["leader"] for result in results) == 1
    assert lightning_fit.files(directory) == lightning_fit.files(directory / "alone")
    return results


@pytest.mark.long
def test_two_workers_of_a_gang_share_the_batches(tmp_path):
    run = shoal_run("-n", "2", "--", *command({"patience": 2}), cwd=tmp_path, timeout=170)
    assert run.code == 0, run
    results = check_outcome(tmp_path, patience=2)
    shares = Counter(entry["worker"] for entry in trainer.read_journal(tmp_path, "batch"))
    assert shares == dict.fromkeys((0, 1), 5 * results[0]["outcome"]["epochs"])


@pytest.mark.parametrize(
    ("workers", "faults"),
    [
        pytest.param(
            "2:2",
            [{"at": "batch", "step": 4, "worker": 1}, {"at": "save", "step": 9}],
            id="a worker in a step and the leader in a save, with replacements",
        ),
        pytest.param(
            "3:3",
            [
                {"at": "batch", "step": 1, "worker": 0},
                {"at": "validation", "step": 6, "worker": 2},
                {"at": "fitted", "leader": False},
            ],
            id="the leader in a step, a worker in a validation, and one after the fit",
            marks=pytest.mark.long,
        ),
        pytest.param(
            "1:4",
            [{"at": "validation", "step": 3, "worker": 0}, {"at": "save", "step": 6}],
            id="leaders in a validation and a save, without waiting",
            marks=pytest.mark.long,
        ),
        pytest.param("4:4", [], id="four workers", marks=pytest.mark.long),
    ],
)
def test_workers_and_leaders_are_killed(tmp_path, workers, faults):
    settings = {"epochs": 4, "hooks": int(workers != "3:3")}
    flags = "-n", workers, "--max-restarts", 9, "--"
    run = shoal_run(*flags, *command(settings | {"faults": faults}), cwd=tmp_path, timeout=290)
    assert run.code == 0, run
    assert training.fired(tmp_path) == list(range(len(faults)))
    check_outcome(tmp_path, **settings)


@pytest.mark.long
def test_a_job_is_shrunk_suspended_resumed_and_regrown(tmp_path):
    with cluster_up(tmp_path, CONFIG) as cluster:
        settings = {"until_told": True, "pause": 0.3}
        job = cluster.submit(command(settings), queue="borrower", workers="1:2")

        def await_work(workers):
            status = cluster.client.status
            wait_until(lambda: [s.workers for s in status(job).workers_over_time[-1:]] == [workers])
            updates = len(trainer.read_journal(tmp_path, "update"))
            wait_until(
                lambda: len(trainer.read_journal(tmp_path, "update")) > updates + 3 * workers
            )

        await_work(2)
        first = cluster.submit("sleep 600", queue="owner", workers=1)
        await_work(1)
        second = cluster.submit("sleep 600", queue="owner", workers=1)
        cluster.await_running(second, 1)
        cluster.client.cancel(first)
        cluster.client.cancel(second)
        await_work(2)
        (tmp_path / "enough").touch()
        status = cluster.wait(job)
    assert status.state == "succeeded"
    batches = Counter((e["step"], e["index"]) for e in trainer.read_journal(tmp_path, "batch"))
    assert max(batches.values()) == 1
    check_outcome(tmp_path, epochs=trainer.read_journal(tmp_path, "result")[0]["outcome"]["epochs"])


@pytest.mark.long
def test_all_are_killed_and_a_new_job_resumes(tmp_path):
    faults = [{"at": "update", "step": 5, "worker": w, "do": "kill together"} for w in (0, 1)]
    options = {"checkpoint": "saves", "checkpoint_every": 0}
    settings = {"epochs": 3, "faults": faults, "options": options, "pause": 0.1}
    flags = "--max-restarts", 0, "--", *command(settings)
    assert shoal_run("-n", "2:2", *flags, cwd=tmp_path, timeout=140).code != 0
    (tmp_path / "journal").unlink()
    run = shoal_run("-n", "1:1", *flags, cwd=tmp_path, timeout=140)
    assert run.code == 0, run
    assert 0 < trainer.read_journal(tmp_path, "update")[0]["step"] <= 5
    check_outcome(tmp_path, epochs=3)


@pytest.mark.long
def test_sigterm_does_not_pass_for_a_finished_fit(tmp_path):
    settings = {"pause": 0.05, "options": {"checkpoint": "saves"}}
    with subprocess.Popen(command(settings), cwd=tmp_path) as process:
        try:
            wait_until(lambda: len(trainer.read_journal(tmp_path, "update")) > 1)
            os.kill(process.pid, signal.SIGTERM)
            assert process.wait(60) in (-signal.SIGTERM, 128 + signal.SIGTERM)
        finally:
            process.kill()
    assert list((tmp_path / "saves").glob("*.safetensors"))
