"""Real jobs that call `should_stop()` and `requeue()`, under preemption, draining and restarts."""

import os
import re
import signal
import sys
from textwrap import dedent

import pytest
from support.cli import shoal_run, wait_until

CONFIG = """
    [queues.owner]
    capacity = 100
    [queues.borrower]
    capacity = 0
    [preemption]
    interval = "0.1s"
    grace = "5m"
    [nodes.n]
    cpus = 2
"""

# The ranks meet at each step through files, as they would in a collective.
PRELUDE = """
import itertools, os, sys, time
from pathlib import Path
import shoal

rank, attempt = int(os.environ.get("RANK", 0)), int(os.environ["SHOAL_RESTARTS"])
ranks = int(os.environ.get("WORLD_SIZE", 1))

def until(condition):
    while not condition():
        time.sleep(0.005)

def mark(name, text=""):
    Path(f"draft.{os.getpid()}").write_text(str(text))
    os.rename(f"draft.{os.getpid()}", name)

def train():
    for step in itertools.count(1):
        Path(f"step.{attempt}.{step}.{rank}").touch()
        until(lambda: all(os.path.exists(f"step.{attempt}.{step}.{r}") for r in range(ranks)))
        if shoal.should_stop():
            mark(f"told.{attempt}.{rank}", step)
            return
        if step == 2:
            mark(f"training.{attempt}.{rank}", os.getpid())
        time.sleep(0.01)
"""


def write_script(cluster, body):
    (cluster.directory / "job.py").write_text(PRELUDE + dedent(body))
    return [sys.executable, "job.py"]


def read(cluster, name):
    wait_until((cluster.directory / name).exists)
    return (cluster.directory / name).read_text()


def await_training(cluster, attempt, ranks=2):
    return [int(read(cluster, f"training.{attempt}.{rank}")) for rank in range(ranks)]


def steps_told(cluster, attempt, ranks=2):
    return {int(read(cluster, f"told.{attempt}.{rank}")) for rank in range(ranks)}


def test_a_gang_stops_at_one_call_and_its_slow_saver_outlasts_any_exit_of_its_peer(up):
    cluster = up(CONFIG)
    body = """
        if attempt == 3:
            sys.exit(shoal.should_stop() or "numpy" in sys.modules)
        train()
        if rank == 1:
            [shoal.requeue, sys.exit, lambda: sys.exit(3)][attempt]()
        until(Path(f"go.{attempt}").exists)
        time.sleep(0.7)  # longer than the survivors of a failure are given
        mark(f"saved.{attempt}")
    """
    job = cluster.submit(write_script(cluster, body), queue="borrower", workers=2)
    for attempt in range(3):
        await_training(cluster, attempt)
        owner = cluster.submit(f"test -e saved.{attempt}", queue="owner")
        assert len(steps_told(cluster, attempt)) == 1
        wait_until(lambda: len(cluster.running(job)) == 1)
        if attempt == 0:
            assert "it has been given notice" in cluster.ok("status", job)
        (cluster.directory / f"go.{attempt}").touch()
        assert cluster.wait(owner).state == "succeeded"
    status = cluster.wait(job)
    assert (status.state, [w.failures for w in status.workers]) == ("succeeded", [0, 0])
    codes = [event.exit_code for event in cluster.events(job, "worker_preempted")]
    assert codes == [143, 0, 0, 0, 3, 0]
    assert len(cluster.events(job, "worker_notified")) == 6


def test_the_agreement_outlasts_a_frozen_rank_and_a_restart_and_a_cancel_still_cancels(up):
    cluster = up(CONFIG)
    job = cluster.submit(
        write_script(cluster, "train(); shoal.requeue()"), queue="owner", workers=2
    )
    frozen = await_training(cluster, 0)[1]
    os.kill(frozen, signal.SIGSTOP)
    cluster.client.cancel(job)
    cluster.restart()
    assert not list(cluster.directory.glob("told.*"))
    os.kill(frozen, signal.SIGCONT)
    assert len(steps_told(cluster, 0)) == 1
    assert cluster.wait(job).state == "cancelled"
    assert [event.exit_code for event in cluster.events(job, "worker_stopped")] == [143, 143]


def test_a_job_that_ignores_the_notice_is_gone_at_the_end_of_its_grace(up):
    cluster = up(CONFIG.replace('"5m"', '"2s"'))
    body = """
        import signal
        if rank == 1:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        train()
        time.sleep(600)
    """
    job = cluster.submit(write_script(cluster, body), queue="borrower", workers=2)
    await_training(cluster, 0)
    cluster.await_running(cluster.submit("sleep 600", queue="owner", cpus=2))
    given = cluster.events(job, "worker_notified")[0].time
    ends = cluster.events(job, "worker_preempted")
    assert {end.worker: end.signal for end in ends} == {0: 15, 1: 9}
    assert min(end.time for end in ends) > given + 1.5


# Like torchrun, it ends all of its processes as soon as one fails.
LAUNCHER = """
import os, subprocess, sys
ranks = [
    subprocess.Popen(sys.argv[1:], env=os.environ | {"RANK": str(rank), "WORLD_SIZE": "2"})
    for rank in range(2)
]
while ranks and os.wait()[1] == 0:
    ranks = ranks[1:] + ranks[:1]
for rank in ranks:
    rank.kill()
"""


@pytest.mark.parametrize("launcher", ["plain", pytest.param("torchrun", marks=pytest.mark.long)])
def test_ranks_inside_one_worker_agree_and_wait_for_each_others_saves(up, launcher):
    cluster = up(CONFIG)
    body = """
        if attempt == 0:
            train()
        if rank == 0:
            time.sleep(1)
            mark(f"saved.{attempt}")
        shoal.requeue()
    """
    write_script(cluster, body)
    (cluster.directory / "launch.py").write_text(LAUNCHER)
    command = {
        "plain": f"{sys.executable} launch.py {sys.executable}",
        "torchrun": f"{sys.executable} -m torch.distributed.run --nproc-per-node 2 "
        '--master-addr 127.0.0.1 --master-port "$MASTER_PORT" --rdzv-id inner',
    }[launcher]
    wrapper = f'[ "$SHOAL_RESTARTS" = 2 ] && exit 0; {command} job.py; sleep 600'
    job = cluster.submit(wrapper, queue="borrower", cpus=2)
    await_training(cluster, 0)
    owner = cluster.submit("test -e saved.0", queue="owner")
    assert len(steps_told(cluster, 0)) == 1
    assert cluster.wait(owner).state == "succeeded"
    status = cluster.wait(job)
    assert (status.state, status.workers[0].failures) == ("succeeded", 0)
    assert (cluster.directory / "saved.1").exists()
    assert cluster.events(job, "job_requeued")[1].reason == "worker 0 called shoal.requeue()"


def test_a_drain_moves_a_job_that_heeds_also_beside_world_and_a_forked_process(up):
    cluster = up(CONFIG + "    [nodes.m]\n    cpus = 2\n")
    body = """
        import numpy as np
        world = shoal.world()
        shoal.should_stop()
        if (child := os.fork()) == 0:
            sys.exit(any(shoal.should_stop() for _ in range(100_000)))
        assert os.waitpid(child, 0)[1] == 0
        if attempt == 0:
            train()
            world.barrier()
            shoal.requeue()
    """
    job = cluster.submit(write_script(cluster, body), queue="owner", workers=2)
    await_training(cluster, 0)
    drained = cluster.running(job)[0].node
    cluster.ok("nodes", "drain", drained)
    assert len(steps_told(cluster, 0)) == 1
    status = cluster.wait(job)
    assert status.state == "succeeded", cluster.client.logs(job)
    assert drained not in {worker.node for worker in status.workers}


def test_an_independent_worker_stops_alone_and_one_that_never_saw_its_notice_succeeds(up):
    cluster = up(CONFIG)
    body = """
        rank = int(os.environ["SHOAL_WORKER"])
        shoal.should_stop()
        mark(f"training.{attempt}.{rank}", 0)
        if attempt == 0:
            until(Path("go").exists if rank == 0 else shoal.should_stop)
    """
    job = cluster.submit(
        write_script(cluster, body), queue="borrower", workers=2, mode="independent"
    )
    await_training(cluster, 0)
    owner = cluster.submit("true", queue="owner", cpus=2)
    wait_until(lambda: len(cluster.events(job, "worker_notified")) == 2)
    wait_until(lambda: cluster.events(job, "worker_preempted"))
    (cluster.directory / "go").touch()
    assert cluster.wait(owner).state == "succeeded"
    status = cluster.wait(job)
    assert (status.state, [worker.starts for worker in status.workers]) == ("succeeded", [1, 2])


def test_a_script_that_heeds_leaves_iterate_as_any_other_and_is_told_after_it(up):
    cluster = up(CONFIG)
    body = """
        def map(state, data):
            mark(f"iterating.{attempt}.{rank}")
            time.sleep(0.01)
            return state

        def update(state, total):
            return shoal.Done(state) if attempt else state

        shoal.should_stop()
        shoal.iterate(0.0, partitions=2, load=int, map=map, update=update)
        if attempt == 1:
            train()
            shoal.requeue()
    """
    job = cluster.submit(write_script(cluster, body), queue="borrower", workers=2)
    read(cluster, "iterating.0.0")
    assert cluster.wait(cluster.submit("true", queue="owner")).state == "succeeded"
    await_training(cluster, 1)
    assert cluster.wait(cluster.submit("true", queue="owner")).state == "succeeded"
    assert len(steps_told(cluster, 1)) == 1
    status = cluster.wait(job)
    assert (status.state, status.rounds_repeated) == ("succeeded", 0)


def test_a_gang_crosses_a_time_limit_at_one_call_and_lets_a_waiting_job_go_first(up):
    cluster = up(CONFIG)
    body = """
        if not os.path.exists("waiter-ran"):
            train()
    """
    flags = {"time_limit": 12, "on_time_limit": "requeue", "max_restarts": 0}
    job = cluster.submit(write_script(cluster, body), queue="owner", workers=2, **flags)
    cluster.submit("touch waiter-ran", queue="owner", cpus=2)
    assert len(steps_told(cluster, 0)) == 1
    status = cluster.wait(job)
    assert status.state == "succeeded"
    assert [(worker.starts, worker.failures) for worker in status.workers] == [(2, 0)] * 2
    assert [event.exit_code for event in cluster.events(job, "worker_stopped")] == [0, 0]


def test_shoal_run_names_a_restart_only_when_one_is_spent(tmp_path):
    script = PRELUDE + "[shoal.requeue, lambda: sys.exit(3), sys.exit][attempt]()"
    run = shoal_run("--max-restarts", 1, "--", sys.executable, "-c", script, cwd=tmp_path)
    assert run.code == 0, run
    assert re.findall("starts again(.*)", run.stderr) == ["", " (restart 1)"]


@pytest.mark.long
@pytest.mark.parametrize("mode", ["gang", "elastic"])
def test_a_run_that_also_heeds_repeats_no_step(up, mode):
    cluster = up(CONFIG)
    body = """
        import torch, shoal.torch
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        loader = torch.utils.data.DataLoader(torch.ones(64, 1), batch_size=2)
        with shoal.torch.Run({"model": model, "optimizer": optimizer}, partitions=2) as run:
            for step in run.steps(loader, steps=10**6):
                for batch in step:
                    model(batch).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                with open(f"journal.{os.environ['SHOAL_WORKER']}", "a") as journal:
                    print(step.number, file=journal)
                mark(f"training.{attempt}.{os.environ['SHOAL_WORKER']}", 0)
                if shoal.should_stop():
                    shoal.requeue()
                time.sleep(0.01)
    """
    job = cluster.submit(write_script(cluster, body), queue="borrower", workers=2, mode=mode)
    for attempt in range(2):
        await_training(cluster, attempt)
        assert cluster.wait(cluster.submit("true", queue="owner", cpus=2)).state == "succeeded"
    await_training(cluster, 2)
    cluster.client.cancel(job)
    status = cluster.wait(job)
    assert (status.state, [worker.failures for worker in status.workers]) == ("cancelled", [0, 0])
    steps = [int(line) for line in read(cluster, "journal.0").splitlines()]
    assert steps == list(range(steps[0], steps[0] + len(steps)))


@pytest.mark.long
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_loaders_processes_are_never_told_and_live_through_the_save(up, method):
    cluster = up(CONFIG)
    body = f"""
        import torch

        def collate(rows):
            return shoal.should_stop()

        if __name__ == "__main__" and attempt == 0:
            answers = iter(torch.utils.data.DataLoader(
                range(10**6), num_workers=2, collate_fn=collate, multiprocessing_context="{method}"
            ))
            assert not next(answers) and not next(answers)
            train()
            mark("answers", any(next(answers) for _ in range(20)))
            shoal.requeue()
    """
    job = cluster.submit(write_script(cluster, body), queue="borrower")
    await_training(cluster, 0, ranks=1)
    assert (
        cluster.wait(cluster.submit("test -e answers", queue="owner", cpus=2)).state == "succeeded"
    )
    assert read(cluster, "answers") == "False"
    assert cluster.wait(job).state == "succeeded"
