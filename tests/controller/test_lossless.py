"""Tests that preempting or draining a training job loses no work and does not change its result."""

import os
import re
import shlex
import signal
from collections import Counter

import pytest
from support import trainer, training
from support.cli import wait_until

CONFIG = """
    [queues.owner]
    capacity = 100
    [queues.borrower]
    capacity = 0
    [preemption]
    interval = "0.1s"
    grace = "{grace}"
    [nodes.n]
    cpus = 2
    count = 2
"""
# Training that runs until the test ends it, and is compared with a run of as many iterations.
ENDLESS = {"slow_until": "never", "options": {"iterations": None}}


class Training:
    """An endless training job in the borrowing queue, with methods to observe and finish it."""

    def __init__(self, cluster, workers="2:4", faults=(), **flags):
        self.cluster, self.directory = cluster, cluster.directory
        command = training.command(ENDLESS | {"faults": list(faults)})
        self.job = cluster.submit(command, queue="borrower", workers=workers, **flags)

    @property
    def status(self):
        status = self.cluster.client.status(self.job)
        assert status.state != "failed", status
        return status

    def await_work(self, workers):
        """Wait until that many workers have run a few iterations. Return their pids by slot."""
        wait_until(
            lambda: [size.workers for size in self.status.workers_over_time[-1:]] == [workers]
        )
        updates = len(self.journal("update"))
        wait_until(lambda: len(self.journal("update")) > updates + 2)
        return {worker.worker: worker.pid for worker in self.cluster.running(self.job)}

    def journal(self, what):
        return trainer.read_journal(self.directory, what)

    def resume(self, fault):
        (self.directory / f"resume-{fault}").touch()

    def finish(self):
        """End the job, and check that its result is bitwise identical to an undisturbed run's.

        Returns the number of iterations in which some partition was computed twice.
        """
        (self.directory / "enough").touch()
        status = self.cluster.wait(self.job)
        assert status.state == "succeeded", status
        iterations = self.journal("result")[0]["rounds"]
        assert training.digests(self.directory) == training.undisturbed(
            {"options": {"iterations": iterations}}
        )
        assert status.progress.rounds == iterations
        maps = Counter((entry["iteration"], entry["partition"]) for entry in self.journal("map"))
        return len({iteration for (iteration, _), count in maps.items() if count > 1})


def submit_owner(cluster, cpus=2):
    """Submit a job to the queue that has the guarantee, so that the borrower is preempted."""
    return cluster.submit("sleep 600", queue="owner", workers=cpus)


def pause_next_iteration(directory):
    """Trigger the job's pause fault, and wait until a worker has paused."""
    (directory / "fired-cue").touch()
    wait_until(lambda: training.fired(directory))


PAUSE_ON_CUE = {"at": "update", "do": "pause", "after": "cue"}


@pytest.mark.parametrize("trouble", ["none", "controller killed", "writer killed", "other killed"])
def test_a_borrower_shrinks_is_suspended_resumes_and_regrows(up, trouble):
    cluster = up(CONFIG.format(grace="10m"))
    job = Training(cluster, faults=[] if trouble == "none" else [PAUSE_ON_CUE])
    four = job.await_work(4)
    loads = len(job.journal("load"))

    if trouble == "controller killed":
        pause_next_iteration(cluster.directory)
    first = submit_owner(cluster)
    if trouble == "controller killed":
        wait_until(lambda: sum(bool(worker.leaving) for worker in job.status.workers) == 2)
        cluster.kill()
        job.resume(0)
        cluster.start()
    cluster.await_running(first, 2)
    two = job.await_work(2)
    assert two.items() < four.items()
    assert len(job.journal("load")) - loads == 4

    if trouble in ("writer killed", "other killed"):
        pause_next_iteration(cluster.directory)
    second = submit_owner(cluster)
    if trouble in ("writer killed", "other killed"):
        wait_until(lambda: all(worker.leaving for worker in cluster.running(job.job)))
        os.kill(two[min(two) if trouble == "writer killed" else max(two)], signal.SIGKILL)
        job.resume(0)
    cluster.await_running(second, 2)
    assert job.status.state == "queued"

    cluster.client.cancel(first)
    resumed = job.await_work(2)
    cluster.client.cancel(second)
    assert job.await_work(4).items() > resumed.items()

    allowed = trouble in ("writer killed", "other killed")
    assert job.finish() <= job.status.rounds_repeated <= allowed
    assert [size.workers for size in job.status.workers_over_time][:4] == [4, 2, 0, 2]
    assert [worker.failures for worker in job.status.workers] == [0] * 4
    assert len(cluster.events(job.job, "worker_preempted")) == 4
    shown = cluster.ok("status", job.job)
    assert f"done, {job.status.rounds_repeated} repeated" in shown
    assert ", then 0 for " in shown


@pytest.mark.parametrize("reclaimed", [2, 4], ids=["shrunk", "suspended"])
def test_an_iteration_that_outlasts_the_grace_is_the_only_one_repeated(up, reclaimed):
    cluster = up(CONFIG.format(grace="2s"))
    job = Training(cluster, faults=[{"at": "map", "worker": 3, "do": "pause", "after": "cue"}])
    job.await_work(4)
    pause_next_iteration(cluster.directory)
    owner = submit_owner(cluster, reclaimed)
    cluster.await_running(owner, reclaimed)
    cluster.client.cancel(owner)
    job.resume(0)
    job.await_work(4)
    assert job.finish() == job.status.rounds_repeated == 1
    assert not cluster.events(job.job, "worker_failed")


def test_a_gang_that_iterates_is_suspended_without_loss_too(up):
    cluster = up(CONFIG.format(grace="10m"))
    job = Training(cluster, workers=3)
    job.await_work(3)
    assert cluster.wait(cluster.submit("true", queue="owner", workers=2)).state == "succeeded"
    job.await_work(3)
    assert job.finish() == job.status.rounds_repeated == 0
    assert len(cluster.events(job.job, "job_requeued")) == 1


def test_a_drain_loses_no_work_either(up):
    cluster = up(CONFIG.format(grace="10m"))
    job = Training(cluster)
    job.await_work(4)
    cluster.ok("nodes", "drain", "n-0")
    job.await_work(2)
    wait_until(lambda: {worker.node for worker in cluster.running(job.job)} == {"n-1"})
    cluster.client.drain("n-1")
    wait_until(lambda: job.status.state == "queued")
    cluster.client.resume("n-0")
    job.await_work(2)
    assert job.finish() == job.status.rounds_repeated == 0


def test_two_elastic_jobs_of_a_queue_share_its_free_resources(up):
    cluster = up(CONFIG.format(grace="10m"))
    job = Training(cluster, workers="1:4")
    job.await_work(4)
    other = cluster.submit("sleep 600", queue="borrower", workers="1:4")
    cluster.await_running(other, 2)
    job.await_work(2)
    assert job.finish() == 0
    cluster.await_running(other, 4)


@pytest.mark.parametrize(("calls", "reclaimed"), [(1, 4), (2, 2), (2, 4)])
def test_a_preemption_in_the_last_iteration_of_a_call_repeats_nothing(up, calls, reclaimed):
    cluster = up(CONFIG.format(grace="10m"))
    settings = {"calls": calls, "faults": [{"at": "update", "iteration": 11, "do": "pause"}]}
    job = cluster.submit(training.command(settings), queue="borrower", workers="2:4")
    wait_until(lambda: training.fired(cluster.directory))
    owner = submit_owner(cluster, reclaimed)
    wait_until(lambda: any(worker.leaving for worker in cluster.running(job)))
    (cluster.directory / "resume-0").touch()
    cluster.await_running(owner, reclaimed)
    cluster.client.cancel(owner)
    status = cluster.wait(job)
    assert (status.state, status.rounds_repeated) == ("succeeded", 0)
    assert len(trainer.read_journal(cluster.directory, "map")) == calls * 12 * 8
    assert training.digests(cluster.directory) == training.undisturbed(settings)


@pytest.mark.parametrize(
    ("wrapper", "words"),
    [("until {}; do :; done", "began another call|lost its"), ("{} || sleep 600", "lost its")],
    ids=["and runs it again", "and lingers"],
)
def test_a_wrapper_that_outlives_its_script_is_replaced(up, wrapper, words):
    cluster = up(CONFIG.format(grace="10m"))
    settings = {"faults": [{"at": "map", "iteration": 3, "worker": 1}]}
    wrapper = wrapper.replace("{}", shlex.join(training.command(settings)))
    job = cluster.submit(wrapper, queue="borrower", workers="2:2")
    assert cluster.wait(job).state == "succeeded"
    (failure,) = cluster.events(job, "worker_failed")
    assert re.match(words, failure.reason)
    assert training.digests(cluster.directory) == training.undisturbed(settings)
