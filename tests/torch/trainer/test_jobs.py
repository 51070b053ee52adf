"""`train` gives bitwise identical results on real workers, through kills and preemption."""

import json
import signal
import subprocess
import sys
from collections import Counter

import pytest
from support import torch_trainer, trainer, training
from support.cli import clean_environment, shoal_run, wait_until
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
    count = 2
"""


def command(settings):
    return [sys.executable, torch_trainer.__file__, json.dumps(settings)]


def check_outcome(directory, settings):
    """Assert that every worker ended as a single process does, and `on_step` saw every step."""
    expected, _ = torch_trainer.run(settings)
    results = trainer.read_journal(directory, "result")
    assert all(result["outcome"] == expected for result in results)
    assert any(result["leader"] for result in results)
    losses = sorted({(e["step"], e["loss"]) for e in trainer.read_journal(directory, "step")})
    assert [step for step, _ in losses] == list(range(expected["steps"]))
    for entry in trainer.read_journal(directory, "memory"):
        assert entry["sum"] == pytest.approx(sum(x for _, x in losses[: entry["step"] + 1]))
    return results


def repeated_steps(directory):
    runs = Counter(
        (e["iteration"], e["partition"]) for e in trainer.read_journal(directory, "loss")
    )
    # The first gradient that comes in pieces makes a worker run its partitions again.
    return {step for (step, _), count in runs.items() if count > 1} - {8, 9}


def test_a_gang_of_two_whose_models_start_differently(tmp_path):
    run = shoal_run("-n", 2, "--", *command({}), cwd=tmp_path)
    assert run.code == 0, run
    assert len(check_outcome(tmp_path, {})) == 2
    assert {entry["worker"] for entry in trainer.read_journal(tmp_path, "loss")} == {0, 1}
    assert len(trainer.read_journal(tmp_path, "step")) == 12
    assert not repeated_steps(tmp_path)


def test_three_workers_over_tcp_killed_in_the_sum_the_broadcast_and_the_callback(tmp_path):
    faults = [
        {"at": "reduce", "iteration": 3, "worker": 2},
        {"at": "broadcast", "iteration": 5, "worker": 0},
        {"at": "on_step", "iteration": 9},
    ]
    settings = {"stop_at": 9, "faults": faults}
    flags = "-n", "3:3", "--env", "SHOAL_TRANSPORT=tcp"
    run = shoal_run(*flags, "--", *command(settings), cwd=tmp_path, timeout=170)
    assert run.code == 0, run
    assert training.fired(tmp_path) == list(range(len(faults)))
    results = check_outcome(tmp_path, {"stop_at": 9})
    assert [(r["outcome"]["steps"], r["outcome"]["stopped"]) for r in results] == [(10, True)] * 3
    assert repeated_steps(tmp_path) <= {3, 5}


@pytest.mark.long
def test_four_workers_are_shrunk_suspended_resumed_and_regrown(tmp_path):
    with cluster_up(tmp_path, CONFIG) as cluster:
        job = cluster.submit(command({"steps": None}), queue="borrower", workers="2:4")

        def await_work(workers):
            status = cluster.client.status
            wait_until(lambda: [s.workers for s in status(job).workers_over_time[-1:]] == [workers])
            steps = len(trainer.read_journal(tmp_path, "step"))
            wait_until(lambda: len(trainer.read_journal(tmp_path, "step")) > steps + 2)

        await_work(4)
        first = cluster.submit("sleep 600", queue="owner", workers=2)
        await_work(2)
        second = cluster.submit("sleep 600", queue="owner", workers=2)
        cluster.await_running(second, 2)
        assert cluster.client.status(job).state == "queued"
        cluster.client.cancel(first)
        await_work(2)
        cluster.client.cancel(second)
        await_work(4)
        (tmp_path / "enough").touch()
        status = cluster.wait(job)
    assert status.state == "succeeded"
    assert [worker.failures for worker in status.workers] == [0] * 4
    assert status.rounds_repeated == len(repeated_steps(tmp_path)) == 0
    steps = trainer.read_journal(tmp_path, "result")[0]["outcome"]["steps"]
    assert len(check_outcome(tmp_path, {"steps": None, "stop_at": steps - 1})) == 4


def test_sigterm_in_the_middle_of_the_optimizer_saves_a_whole_step(tmp_path, restart):
    options = {"checkpoint": str(tmp_path / "saves")}
    settings = {"options": options, "faults": [{"at": "optimizer", "iteration": 4, "do": "pause"}]}
    with subprocess.Popen(command(settings), cwd=tmp_path, env=clean_environment(tmp_path)) as run:
        try:
            wait_until(lambda: training.fired(tmp_path))
            run.terminate()
        finally:
            (tmp_path / "resume-0").touch()
    assert run.returncode == -signal.SIGTERM
    restart()
    assert torch_trainer.run({"options": options, "steps": 5}) == torch_trainer.run({"steps": 5})
    restart()
    with pytest.raises(Exception, match="already has 5 iterations"):
        torch_trainer.run({"options": options, "steps": 4})


def test_a_nan_gradient_is_the_canonical_nan_on_every_worker(tmp_path):
    script = """if True:
        import torch, shoal.torch
        model = torch.nn.Linear(40, 1, bias=False)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        shoal.torch.train(model, optimizer, partitions=2, steps=1,
                          load=lambda partition: (partition - 0.5) * torch.inf,
                          loss=lambda model, infinity, step: (model.weight * infinity).sum())
        print(set(model.weight.detach().view(torch.int32).flatten().tolist()))
    """
    run = shoal_run("-n", "2:2", "--", sys.executable, "-c", script, cwd=tmp_path)
    assert [line[4:] for line in run.stdout.splitlines()] == [str({0x7FC00000})] * 2, run
