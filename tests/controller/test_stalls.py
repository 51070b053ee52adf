"""Naming the worker that holds up a job's training."""

import os
import re
import signal

from support import trainer, training
from support.cli import wait_until

JOIN_LATE = '[ "$SHOAL_WORKER" = 1 ] && while [ ! -e resume-0 ]; do sleep 0.1; done; exec "$@"'
# For each way of holding the others up: the fault, and the worker that has it.
HOLDUPS = {
    "frozen": ({"at": "broadcast", "worker": 1, "iteration": 2, "do": "freeze"}, 1),
    "frozen leader": ({"at": "update", "iteration": 2, "do": "freeze"}, 0),
    "in map": ({"at": "map", "worker": 1, "iteration": 2, "do": "pause"}, 1),
    "leader in update": ({"at": "update", "iteration": 2, "do": "pause"}, 0),
    "in load": ({"at": "load", "worker": 0, "do": "pause"}, 0),
    "before joining": (None, 1),
}


def test_the_worker_that_the_others_wait_for_is_named_and_not_ended(up):
    cluster, jobs = up("[nodes.n]\ncpus = 12"), {}
    for name, (fault, _) in HOLDUPS.items():
        (directory := cluster.directory / name).mkdir()
        script = f"cd '{directory}'; " + ('exec "$@"' if fault else JOIN_LATE)
        command = training.command({"faults": [fault] if fault else []})
        jobs[name] = cluster.submit(["sh", "-c", script, "sh", *command], workers="2:2")

    def named(job):
        stall = cluster.client.status(job).stall
        return stall and tuple(stall.workers)

    for name, (fault, slot) in HOLDUPS.items():
        directory, job = cluster.directory / name, jobs[name]
        if fault:
            wait_until(lambda directory=directory: training.fired(directory))
        wait_until(lambda job=job, slot=slot: named(job) == (slot,))
        assert f"job {job} is held up by worker {slot}" in cluster.log
        (directory / "resume-0").touch()
        for fired in trainer.read_journal(directory, "fault"):
            os.kill(fired["pid"], signal.SIGCONT)
    for job in jobs.values():
        status = cluster.wait(job)
        assert (status.state, status.stall) == ("succeeded", None)
        assert cluster.events(job, "worker_failed") == []


def test_a_stall_is_cleared_when_iterations_go_on(up):
    cluster = up("[nodes.n]\ncpus = 2")
    settings = {
        "faults": [{"at": "map", "worker": 1, "iteration": 2, "do": "pause"}],
        "map_seconds": 0.02,
        "options": {"iterations": 100_000, "round_timeout": 600},
    }
    job = cluster.submit(training.command(settings), workers="2:2")
    wait_until(lambda: training.fired(cluster.directory))
    stall = wait_until(lambda: cluster.client.status(job).stall)
    assert stall.since >= cluster.client.status(job).started_at
    for command in "status", "why":
        shown = " ".join(cluster.ok(command, job).split())
        assert re.search(r"last iteration ended \w+ ago, and the others wait for worker 1", shown)
    (cluster.directory / "resume-0").touch()
    wait_until(lambda: cluster.client.status(job).stall is None)
    assert cluster.client.status(job).state == "running"
