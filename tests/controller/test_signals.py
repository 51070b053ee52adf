"""Signals for a job's workers: on a preemption, as its notice, and on request."""

import signal
import sys

import pytest
from support.cli import shoal_running, wait_until
from support.cluster import cluster_up

from shoal.controller.embedded import embed
from shoal.errors import Forbidden, InvalidArgument, Unavailable
from shoal.records.nodes import NodeSpec
from shoal.resources import Resources
from shoal.submit.submission import describe_job

CONFIG = """
    [queues.default]
    capacity = 0
    [queues.owner]
    capacity = 100
    [preemption]
    interval = "0.1s"
    grace = "60s"
    [nodes.n]
    cpus = 2
"""
NOTES_SIGNALS = """
import os, signal, sys, time
def note(number, _):
    os.write(1, f"{signal.Signals(number).name}\\n".encode())
    if number == getattr(signal, sys.argv[1]):
        sys.exit()
for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, note)
os.write(1, b"ready\\n")
while True:
    time.sleep(0.01)
"""
LOADS_DATA = """
import os, signal, sys, time, torch
if __name__ == "__main__":
    loader = torch.utils.data.DataLoader(
        range(10**6), num_workers=2, multiprocessing_context=sys.argv[1]
    )
    told = []
    batches = iter(loader)
    signal.signal(signal.SIGTERM, lambda *_: told.append(True))
    for step, batch in enumerate(batches):
        if step == 2:
            print("ready")
        time.sleep(0.01)
        if told:
            time.sleep(1)
            for _ in range(10):  # more than were fetched ahead
                next(batches)
            print("saved")
            break
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with cluster_up(tmp_path_factory.mktemp("signals"), CONFIG) as cluster:
        (cluster.directory / "notes.py").write_text(NOTES_SIGNALS)
        (cluster.directory / "loads.py").write_text(LOADS_DATA)
        yield cluster


@pytest.fixture
def cluster(shared):
    yield shared
    for job in reversed(shared.client.jobs()):
        shared.client.cancel(job.id)
    for job in shared.client.jobs():
        shared.wait(job.id)


def start(cluster, arguments, **flags):
    """Submit a Python script under a shell that does not `exec` it, and wait until it is ready."""
    job = cluster.submit(f"{sys.executable} {arguments}; exit $?", **flags)
    wait_until(lambda: "ready" in cluster.client.logs(job))
    return job


def preempt_all(cluster):
    cluster.await_running(cluster.submit("sleep 600", queue="owner", cpus=2))


@pytest.mark.parametrize(
    "method",
    ["fork", *(pytest.param(each, marks=pytest.mark.long) for each in ("spawn", "forkserver"))],
)
def test_f25_a_script_saves_while_its_loader_lives_and_a_wrapped_one_is_told(cluster, method):
    loading = cluster.submit([sys.executable, "loads.py", method])
    wrapped = start(cluster, "notes.py SIGTERM")
    wait_until(lambda: "ready" in cluster.client.logs(loading))
    preempt_all(cluster)
    assert "saved" in cluster.client.logs(loading).split()
    assert cluster.client.logs(wrapped).split() == ["ready", "SIGTERM"]
    for job in (loading, wrapped):
        assert [event.exit_code for event in cluster.events(job, "worker_preempted")] == [0]
        assert cluster.client.status(job).state == "queued"


@pytest.mark.parametrize("is_shared", [False, True], ids=["private", "shared"])
def test_f26_shoal_run_passes_sigusr1_and_sigusr2_on(cluster, tmp_path, is_shared):
    env = {"SHOAL_HOME": cluster.home} if is_shared else {}
    command = sys.executable, cluster.directory / "notes.py", "SIGUSR2"
    before = len(cluster.client.jobs())
    with shoal_running("-n", 2, "--", *command, cwd=tmp_path, env=env) as run:
        wait_until(lambda: run.stdout.count("ready") == 2)
        run.process.send_signal(signal.SIGUSR1)
        wait_until(lambda: run.stdout.count("SIGUSR1") == 2)
        run.process.send_signal(signal.SIGUSR2)
        assert run.wait().code == 0, run
    assert (run.stdout.count("SIGUSR1"), run.stdout.count("SIGUSR2")) == (2, 2)
    assert len(cluster.client.jobs()) == before + is_shared


def test_a_notice_signal_comes_in_place_of_sigterm_and_exit_0_requeues(cluster):
    job = start(cluster, "notes.py SIGUSR1", notice_signal="usr1")
    preempt_all(cluster)
    assert cluster.client.logs(job).split() == ["ready", "SIGUSR1"]
    assert [event.exit_code for event in cluster.events(job, "worker_preempted")] == [0]
    assert cluster.client.status(job).state == "queued"


@pytest.mark.long
def test_sigterm_follows_a_notice_signal_that_is_not_heeded(cluster):
    job = start(cluster, "notes.py SIGTERM", notice_signal=12, grace=6)
    preempt_all(cluster)
    assert cluster.client.logs(job).split() == ["ready", "SIGUSR2", "SIGTERM"]
    assert cluster.client.status(job).state == "queued"


def test_a_drain_sends_the_notice_signal(cluster):
    job = start(cluster, "notes.py SIGUSR1", notice_signal="USR1")
    cluster.client.drain("n")
    try:
        wait_until(lambda: cluster.client.status(job).state == "queued")
        assert cluster.client.logs(job).split() == ["ready", "SIGUSR1"]
        cluster.client.cancel(job)
    finally:
        cluster.client.resume("n")


@pytest.mark.long
def test_a_time_limit_sends_the_notice_signal(cluster):
    flags = {"time_limit": 13, "grace": 10, "on_time_limit": "requeue"}
    job = start(cluster, "notes.py SIGUSR1", notice_signal="USR1", **flags)
    wait_until(lambda: cluster.events(job, "job_requeued"))
    assert [event.exit_code for event in cluster.events(job, "worker_stopped")][:1] == [0]


def test_a_cancel_sends_no_notice_signal(cluster):
    job = start(cluster, "notes.py SIGTERM", notice_signal="SIGUSR1")
    cluster.client.cancel(job)
    cluster.wait(job)
    assert cluster.client.logs(job).split() == ["ready", "SIGTERM"]


def test_shoal_signal_reaches_a_running_job_of_ones_own_and_no_other(cluster):
    job = start(cluster, "notes.py SIGUSR2", cpus=2)
    queued = cluster.submit("true")
    with pytest.raises(InvalidArgument, match="is queued, and no worker runs"):
        cluster.client.signal(queued, signal.SIGUSR1)
    with pytest.raises(Forbidden):
        cluster.client_of("another").signal(job, "USR1")
    for unknown in ("USR3", 0, -1, 65, "", "1.5"):
        with pytest.raises(InvalidArgument, match="there is no signal"):
            cluster.client.signal(job, unknown)
    cluster.ok("signal", job, "usr2")
    assert cluster.wait(job).state == "succeeded"
    assert cluster.client.logs(job).split() == ["ready", "SIGUSR2"]
    assert len(cluster.events(job, "job_signalled")) == 1
    assert "is succeeded" in cluster.refused("signal", job, "10")


@pytest.mark.parametrize(
    ("lacking", "refusal"),
    [({"agent": None}, "is not connected"), ({"takes_signals": False}, "of an earlier release")],
)
def test_a_signal_that_an_agent_could_not_deliver_is_refused(monkeypatch, lacking, refusal):
    with embed([NodeSpec(name="n", resources=Resources.of(1))]) as jobs:
        job = jobs.submit(describe_job(["sleep", "600"]))
        wait_until(lambda: [worker for worker in jobs.status(job).workers if worker.pid])
        with monkeypatch.context() as patch:
            for name, value in lacking.items():
                patch.setattr(jobs._controller.node_tracker.nodes["n"], name, value)
            with pytest.raises(Unavailable, match=f"no signal was sent: .*{refusal}"):
                jobs.send_signal(job, signal.SIGKILL)
        jobs.send_signal(job, signal.SIGUSR1)
        assert wait_until(lambda: jobs.status(job).failure).signal == signal.SIGUSR1
