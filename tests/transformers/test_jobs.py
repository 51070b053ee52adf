"""The elastic `Trainer` gives the same bits and logs on real workers, whichever of them die."""

import json
import sys
from collections import Counter

import pytest
from safetensors.torch import load_file
from support import hf_trainer as hf
from support import trainer, training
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
long = pytest.mark.long
pytestmark = pytest.mark.timeout(900)


def command(settings):
    return [sys.executable, hf.__file__, json.dumps(settings)]


def run_job(directory, workers, settings, restarts=9):
    flags = "-n", workers, "--max-restarts", restarts
    return shoal_run(*flags, "--", *command(settings), cwd=directory, timeout=800)


def check_outcome(directory, settings):
    """Assert that the workers ended, saved and reported as a single process does."""
    results = trainer.read_journal(directory, "result")
    stop = {"stop_at": results[0]["outcome"]["steps"]} if "pause" in settings else {}
    (directory / "alone").mkdir()
    expected, _ = hf.run(settings | stop, directory / "alone")
    for result in results:
        assert result["outcome"] == expected
    assert sum(result["leader"] for result in results) == 1
    ours, alone = (
        {str(path.relative_to(folder)) for path in folder.rglob("*")}
        for folder in (directory / "out", directory / "alone")
    )
    assert ours == alone
    for name in (name for name in ours if name.endswith(".safetensors")):
        saved, wanted = (load_file(directory / folder / name) for folder in ("out", "alone"))
        assert all(saved[key].equal(wanted[key]) for key in wanted)
    reported = {tuple(json.loads(line)) for line in (directory / "reported").open()}
    assert reported >= {(logs["step"], logs.get("loss")) for logs in expected["history"]}
    return results


def test_a_gang_shares_batches_and_predictions_without_a_process_group(tmp_path):
    run = run_job(tmp_path, "2", {"generates": True})
    assert run.code == 0, run
    assert len(check_outcome(tmp_path, {})) == 2
    batches = Counter(entry["worker"] for entry in trainer.read_journal(tmp_path, "batch"))
    assert batches == {0: 15, 1: 15}
    predictions = trainer.read_journal(tmp_path, "prediction")
    assert Counter(e["worker"] for e in predictions if e["training"]) == {0: 15, 1: 10}
    assert Counter(e["worker"] for e in predictions if not e["training"]) == {0: 3, 1: 3}
    assert len((tmp_path / "reported").read_text().splitlines()) == 10
    generated = [entry["outcome"] for entry in trainer.read_journal(tmp_path, "generated")]
    assert generated == [hf.generate(tmp_path / "generated alone")] * 2
    assert {logs["step"] for logs in generated[0]["history"] if "eval_loss" in logs} == {2, 3, 4}


@long
@pytest.mark.parametrize(
    ("workers", "settings"),
    [
        pytest.param(
            "4:4",
            {
                "faults": [
                    {"at": "batch", "step": 1, "leader": True},
                    {"at": "prediction", "step": 4, "leader": False},
                    {"at": "save", "step": 6},
                ]
            },
            id="the leader in a step, a worker in an evaluation, the leader in a save",
        ),
        pytest.param(
            "3:3",
            {
                "model": {"lora": True},
                "patience": 3,
                "args": {"metric_for_best_model": "accuracy", "num_train_epochs": 9},
                "faults": [
                    {"at": "batch", "step": 0, "leader": False},
                    {"at": "prediction", "step": 2, "leader": True},
                    {"at": "log", "step": 4, "leader": True},
                    {"at": "prediction", "training": False, "leader": True},
                ],
            },
            id="with LoRA and early stopping: a worker in a step, the leader in evaluations",
        ),
    ],
)
def test_workers_and_leaders_are_killed(tmp_path, workers, settings):
    run = run_job(tmp_path, workers, settings)
    assert run.code == 0, run
    assert training.fired(tmp_path) == list(range(len(settings["faults"])))
    check_outcome(tmp_path, settings)


@long
def test_a_worker_that_comes_after_two_trainings_has_their_result(tmp_path):
    settings = {"late": 1, "calls": 2, "model": {"stream": True}, "args": {"max_steps": 7}}
    run = run_job(tmp_path, "1:2", settings)
    assert run.code == 0, run
    assert len(check_outcome(tmp_path, settings)) == 2
    assert {entry["worker"] for entry in trainer.read_journal(tmp_path, "batch")} == {0}


@long
def test_a_job_is_shrunk_suspended_resumed_and_regrown(tmp_path):
    settings = {"pause": 0.3, "args": {"num_train_epochs": 1000, "eval_steps": 1, "save_steps": 1}}
    with cluster_up(tmp_path, CONFIG) as cluster:
        job = cluster.submit(command(settings), queue="borrower", workers="1:2")

        def await_work(workers):
            seen = len(trainer.read_journal(tmp_path, "update"))

            def is_working():
                assert cluster.client.status(job).state != "failed"
                updates = trainer.read_journal(tmp_path, "update")[seen:]
                counts = list(Counter(entry["step"] for entry in updates).values())
                return counts[-4:-1] == [workers] * 3

            wait_until(is_working, timeout=300)

        await_work(2)
        first = cluster.submit("sleep 900", queue="owner", workers=1)
        await_work(1)
        second = cluster.submit("sleep 900", queue="owner", workers=1)
        cluster.await_running(second, 1)
        assert cluster.client.status(job).state == "queued"
        cluster.client.cancel(second)
        await_work(1)
        cluster.client.cancel(first)
        await_work(2)
        (tmp_path / "enough").touch()
        status = cluster.wait(job)
    assert status.state == "succeeded"
    assert [worker.failures for worker in status.workers] == [0, 0]
    batches = Counter(entry["step"] for entry in trainer.read_journal(tmp_path, "batch"))
    assert all(count == (4, 4, 2)[step % 3] for step, count in batches.items())
    assert len(check_outcome(tmp_path, settings)) == 2


@long
def test_all_are_killed_inside_a_save_and_a_new_job_resumes(tmp_path):
    faults = [{"at": "save", "step": 6, "worker": worker} for worker in (0, 1)]
    settings = {"resume": True, "faults": faults}
    (tmp_path / "out").mkdir()
    assert run_job(tmp_path, "1:2", settings, restarts=0).code != 0
    assert (tmp_path / "out" / "checkpoint-6").exists()
    (tmp_path / "journal").unlink()
    run = run_job(tmp_path, "1:1", settings)
    assert run.code == 0, run
    assert trainer.read_journal(tmp_path, "batch")[0]["step"] == 4
    check_outcome(tmp_path, settings)
