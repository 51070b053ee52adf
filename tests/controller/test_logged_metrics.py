"""What real jobs log reaches their status and their series."""

import json
import signal
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import httpx
import pytest
from support import cli
from support.cli import TIMEOUT, wait_until
from support.cluster import cluster_up

from shoal.errors import Forbidden

CONFIG = "[nodes.a]\ncpus = 8\n"
PRELUDE = """
import os, signal, sys, time, shoal
worker, restarts = int(os.environ["SHOAL_WORKER"]), int(os.environ["SHOAL_RESTARTS"])
def touch(name): open(name, "w").close()
def wait_for(name):
    while not os.path.exists(name): time.sleep(0.02)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with cluster_up(tmp_path_factory.mktemp("metrics"), CONFIG) as cluster:
        yield cluster


def submit(cluster, script, **flags):
    env = {"PYTHONPATH": str(Path(cli.__file__).parents[1])}
    return cluster.submit([sys.executable, "-c", PRELUDE + dedent(script)], env=env, **flags)


def finish(cluster, job):
    status = cluster.client.wait(job, 3 * TIMEOUT)
    assert status.state == "succeeded", cluster.client.logs(job)
    return status


def points(cluster, job, name="loss"):
    (series,) = cluster.client.metrics(job, name).values()
    return list(zip(series.steps, series.values, strict=True))


def get(cluster, path):
    headers = {"Authorization": f"Bearer {cluster.token}"}
    return httpx.get(f"{cluster.address}/api/v1{path}", headers=headers, trust_env=False)


@pytest.fixture(scope="module")
def varied(cluster):
    script = """
        import numpy as np
        shoal.log(loss=0.5)
        shoal.log(loss=np.float32(0.25), count=np.array([12345678]), done=True)
        shoal.log({"val/<b> é": float("nan"), "low": -np.inf}, step=np.int64(7))
        for _ in range(2):
            shoal.log({"a\\nb": 1}, text="0.5", row=np.zeros(3), kept=1)
        shoal.log(0.3)
        shoal.log(kept=2, step=0.5)
    """
    return finish(cluster, submit(cluster, script))


def test_the_latest_values_are_in_the_status_once_the_job_has_ended(cluster, varied):
    expected = {"loss": 0.25, "count": 12345678, "done": 1, "kept": 2}
    assert varied.metrics == expected | {"val/<b> é": "NaN", "low": "-Infinity"}
    as_json = json.loads(cluster.ok("status", varied.id, "--json"), parse_constant=pytest.fail)
    assert as_json["metrics"] == varied.metrics
    rows = [line.split() for line in cluster.ok("status", varied.id).splitlines()]
    assert all(row in rows for row in (["loss", "0.25"], ["count", "12345678"], ["low", "-inf"]))


def test_series_have_steps_and_unix_times(cluster, varied):
    assert points(cluster, varied.id) == [(0, 0.5), (1, 0.25)]
    assert points(cluster, varied.id, "val/<b> é") == [(7, "NaN")]
    assert list(cluster.client.metrics(varied.id, "low", "loss", "none")) == ["loss", "low"]
    times = cluster.client.metrics(varied.id)["loss"].times
    assert varied.started_at < times[0] <= times[1] < varied.finished_at
    assert get(cluster, f"/jobs/{varied.id}/metrics?points=1").status_code == 400


def test_what_cannot_be_logged_is_named_once(cluster, varied):
    assert cluster.client.logs(varied.id).splitlines() == [
        r"shoal: a metric's name has 1 to 200 printable characters, so 'a\nb' is left out.",
        "shoal: shoal.log takes single numbers, but 'text' is a str.",
        "shoal: shoal.log takes single numbers, but 'row' is a ndarray of shape (3,).",
        "shoal: shoal.log takes names with its numbers, as in shoal.log(loss=0.3).",
        "shoal: a metric's step is a whole number up to 2**53, so 0.5 is ignored.",
    ]


def test_another_user_sees_no_metrics(cluster, varied):
    other = cluster.client_of("bob")
    assert other.status(varied.id).metrics == {}
    assert [job.metrics for job in other.jobs() if job.id == varied.id] == [{}]
    with pytest.raises(Forbidden, match="may read its metrics"):
        other.metrics(varied.id)


def test_outside_a_job_it_starts_and_loads_nothing(tmp_path):
    script = """
        import shoal, sys, threading
        shoal.log(loss=0.3, text="x")
        print(threading.active_count(), {"numpy", "socket"} & sys.modules.keys())
    """
    command = [sys.executable, "-c", dedent(script)]
    env = cli.clean_environment(tmp_path, None)
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=TIMEOUT)
    assert (done.stdout, done.stderr) == ("1 set()\n", "")


def test_a_gang_that_restarts_draws_each_step_once(cluster):
    script = """
        for step in range(3, 8) if restarts else range(6):
            shoal.log(loss=100 * worker + 10 * restarts, step=step)
        if worker == 0 and not restarts:
            sys.exit(1)
    """
    job = finish(cluster, submit(cluster, script, workers=2, max_restarts=1))
    assert points(cluster, job.id) == list(enumerate([0, 0, 0, 10, 10, 10, 10, 10]))


def test_elements_forked_children_and_exit_handlers_log(cluster):
    script = """
        import atexit, multiprocessing
        atexit.register(lambda: shoal.log(at_exit=1))
        shoal.log(index=int(os.environ["SHOAL_ARRAY_INDEX"]))
        child = multiprocessing.get_context("fork").Process(target=lambda: shoal.log(child=2))
        child.start(), child.join()
    """
    array = finish(cluster, submit(cluster, script, array="3,4"))
    found = [element.metrics for element in cluster.client.elements(array.id)]
    assert found == [{"index": index, "child": 2, "at_exit": 1} for index in (3, 4)]
    assert array.metrics == {}


def test_the_limit_on_names_holds_across_workers(cluster):
    script = 'shoal.log({f"{worker}/{i}": i for i in range(150)})'
    job = finish(cluster, submit(cluster, script, workers=2, mode="independent"))
    assert len(job.metrics) == 200
    assert cluster.client.logs(job.id).count("a job may log 200 names") == 1


def test_in_iterate_the_step_is_the_iteration(cluster):
    script = """
        def update(state, total):
            shoal.log(loss=state)
            return state + 1
        shoal.log(loss=99, step=0)
        shoal.iterate(10, partitions=2, load=int, map=lambda *_: 1, update=update, iterations=3)
    """
    job = finish(cluster, submit(cluster, script, workers="1:2"))
    assert points(cluster, job.id) == [(0, 10), (1, 11), (2, 12)]


def test_logging_goes_on_while_the_controller_is_frozen_and_then_dead(up):
    script = """
        shoal.log(before=1)
        wait_for("frozen")
        for step in range(100_000):
            shoal.log(loss=9 if step == 4321 else 1 / (step + 1))
        touch("logged"), wait_for("restarted")
    """
    cluster = up(CONFIG)
    job = submit(cluster, script)
    wait_until(lambda: cluster.client.status(job).metrics)
    cluster.process.send_signal(signal.SIGSTOP)
    (cluster.directory / "frozen").touch()
    wait_until((cluster.directory / "logged").exists)
    cluster.restart()
    (cluster.directory / "restarted").touch()
    assert finish(cluster, job).metrics == {"before": 1, "loss": 1e-5}
    found = points(cluster, job)
    assert {(0, 1), (4321, 9), (99_999, 1e-5)} <= set(found)
    assert len(found) <= 1000


@pytest.mark.long
def test_a_process_exits_though_the_controller_stays_frozen(up):
    cluster = up(CONFIG)
    script = "import shoal; shoal.log(loss=1)"
    job = cluster.submit(
        f"until [ -e frozen ]; do sleep 0.05; done; {sys.executable} -c '{script}' && touch exited"
    )
    cluster.await_running(job)
    cluster.process.send_signal(signal.SIGSTOP)
    (cluster.directory / "frozen").touch()
    wait_until((cluster.directory / "exited").exists)
    cluster.process.send_signal(signal.SIGCONT)
    finish(cluster, job)
    assert "the last metrics may be lost" in cluster.client.logs(job)


@pytest.mark.long
def test_a_batch_script_and_its_steps_log(cluster):
    log = f"{sys.executable} -c 'import os, shoal; shoal.log(%s)'"
    step = log % 'loss=10 + int(os.environ["SLURM_PROCID"])'
    script = f"#!/bin/sh\n#SBATCH -n 3\n{log % 'script=1'}\nsrun {step}\n"
    (cluster.directory / "job.sh").write_text(script)
    cluster.ok("slurm", "install", commands := cluster.directory / "bin")
    env = cluster.env | {"PATH": f"{commands}:{cluster.env['PATH']}"}
    sbatch = [commands / "sbatch", "--parsable", "job.sh"]
    job = subprocess.check_output(sbatch, cwd=cluster.directory, env=env, timeout=TIMEOUT)
    assert finish(cluster, job.decode().strip()).metrics == {"script": 1, "loss": 10}


@pytest.mark.long
@pytest.mark.timeout(600)
def test_run_and_train_log_each_step_once_though_the_leader_dies(cluster):
    pytest.importorskip("torch")
    script = """
        import torch, shoal.torch
        model = torch.nn.Linear(1, 1)
        with shoal.torch.Run({"model": model}, partitions=2) as run:
            for step in run.steps([torch.ones(1) * i for i in range(12)], epochs=1):
                for x in step:
                    model(x).backward()
                    step.log(mean=x)
                    if (step.number, worker, restarts) == (3, 0, 0):
                        os.kill(os.getpid(), signal.SIGKILL)
                step.log(own=-step.number)
        shoal.log(tensor=model.weight.sum() * 0 + 2, half=torch.ones(1, dtype=torch.bfloat16))
        shoal.torch.train(
            model, torch.optim.SGD(model.parameters(), 0.1),
            loss=lambda model, data, step: model.weight.sum() * 0 + step,
            load=int, partitions=2, steps=3,
        )
    """
    job = finish(cluster, submit(cluster, script, workers="2:2", mode="elastic"))
    assert job.workers[0].attempt == 1
    assert points(cluster, job.id, "mean") == [(step, 2 * step + 0.5) for step in range(6)]
    assert points(cluster, job.id, "own") == [(step, -step) for step in range(6)]
    assert points(cluster, job.id) == [(0, 0), (1, 1), (2, 2)]
    assert (job.metrics["tensor"], job.metrics["half"]) == (2, 1)


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize("is_elastic", [False, True])
def test_a_trainers_logs(cluster, is_elastic):
    pytest.importorskip("transformers")
    script = f"""
        import json, shoal.transformers
        from support import heeding_trainer as script
        if {is_elastic}:
            script.Trainer = shoal.transformers.Trainer
        trainer = script.train("hf{is_elastic}", heeds={not is_elastic}, logging_steps=2)
        json.dump(trainer.state.log_history, open("history.json", "w"))
    """
    job = finish(cluster, submit(cluster, script))
    history = json.loads((cluster.directory / "history.json").read_text())
    for name, count in (("loss", 7), ("eval_loss", 3), ("train_loss", 1)):
        expected = [(entry["step"], entry[name]) for entry in history if name in entry]
        assert (points(cluster, job.id, name), len(expected)) == (expected, count)


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize("is_elastic", [False, True])
def test_lightnings_logs_without_a_logger(cluster, is_elastic):
    pytest.importorskip("lightning")
    script = f"""
        import lightning, torch, shoal.lightning as ours
        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)
            def training_step(self, x):
                self.log("loss", x.sum())
                return self.layer(x).sum()
            def validation_step(self, x):
                self.log("val", self.current_epoch + 0.5)
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)
        options = {{"callbacks": [ours.PreemptionCallback("saves")]}}
        if {is_elastic}:
            options = {{"strategy": ours.ElasticStrategy()}}
        data = torch.utils.data.DataLoader([torch.ones(1) * i for i in range(4)])
        lightning.Trainer(
            max_epochs=2, log_every_n_steps=2, logger=False, enable_checkpointing=False, **options
        ).fit(Module(), data, data)
    """
    job = finish(cluster, submit(cluster, script))
    assert points(cluster, job.id) == [(1, 1), (3, 3), (5, 1), (7, 3)]
    assert points(cluster, job.id, "val") == [(3, 0.5), (7, 1.5)]
    assert job.metrics == {"loss": 3, "epoch": 1, "val": 1.5}
