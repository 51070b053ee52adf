"""Work that finished on a lost node, and jobs that keep losing their node."""

import pytest

from shoal.lifecycle import Cluster, Settings, StartWorker
from shoal.records.jobs import Exit, Progress, WorkerId
from shoal.records.membership import Presence
from shoal.records.nodes import NodeSpec
from shoal.resources import Resources
from shoal.scheduler import Scheduler
from shoal.submit.submission import describe_job

SUCCESS = Exit(code=0)


class OneNode:
    """A cluster of one node, whose agent starts workers at once."""

    def __init__(self):
        self.now, self.starts = 0.0, []
        self.cluster = Cluster(Scheduler(), Settings())
        self.connect()

    def submit(self, **flags):
        order = len(self.cluster.jobs) + 1
        job = self.cluster.submit(self.now, order, "ana", describe_job(["train"], **flags))
        self.wait(0)
        return job

    def wait(self, seconds):
        self.now += seconds
        while (effects := self.cluster.advance(self.now)).jobs:
            for action in effects.actions:
                if isinstance(action, StartWorker):
                    self.starts.append(action.worker)
                    self.cluster.worker_reported(self.now, action.worker, 7, 20_000, None)

    def lose(self):
        self._declare(usable=False)
        self.cluster.node_lost(self.now, "a", "silence")
        self.wait(10)

    def connect(self):
        self._declare(usable=True)
        self.cluster.node_connected(self.now, "a", [])

    def report(self, worker, ending):
        self.cluster.worker_reported(self.now, worker, 7, None, ending)

    def _declare(self, usable):
        self.cluster.set_node(NodeSpec(name="a", resources=Resources.of(4)), usable)


@pytest.mark.parametrize(
    ("mode", "second", "started_again"),
    [
        ("gang", SUCCESS, []),
        ("gang", Exit(code=1), [0, 1]),
        ("independent", Exit(code=0, signalled=True), [1]),
        ("elastic", Exit(lost=True), [1]),
    ],
)
def test_only_what_did_not_finish_on_a_lost_node_runs_again(mode, second, started_again):
    node = OneNode()
    job = node.submit(workers=2, mode=mode)
    node.lose()
    node.connect()
    for worker, ending in zip(node.starts, [SUCCESS, second], strict=True):
        node.report(worker, ending)
    node.wait(1)
    assert [worker.slot for worker in node.starts[2:]] == started_again
    assert job.state == ("running" if started_again else "succeeded")


@pytest.mark.parametrize("doubt", ["it was training", "it was refused", "it was replaced"])
def test_an_exit_code_of_0_on_a_lost_node_is_not_always_success(doubt):
    node = OneNode()
    job = node.submit(workers="1:1")
    (worker,) = node.starts
    if doubt == "it was training":
        node.cluster.from_workers.worker_present(node.now, worker, Presence(call=0))
    node.lose()
    node.connect()
    if doubt == "it was refused":
        node.cluster.from_workers.worker_refused(node.now, worker)
    if doubt == "it was replaced":
        node.wait(1)
    node.report(worker, SUCCESS)
    node.wait(1)
    assert (job.state, node.starts) == ("running", [worker, WorkerId(job.id, 0, 1)])


@pytest.mark.parametrize("place", range(3))
def test_a_job_that_keeps_bringing_its_node_down_fails_and_its_neighbours_do_not(place):
    node = OneNode()
    jobs = [node.submit() for _ in range(3)]
    culprit = jobs.pop(place)
    for _ in range(1000):
        node.wait(1)
        if culprit.holding and culprit.workers[0].has_process:
            node.wait(2)
            node.lose()
            node.connect()
    assert culprit.state == "failed"
    assert "its node was lost" in culprit.reason
    assert [job.workers[0].state for job in jobs] == ["running", "running"]


@pytest.mark.parametrize(("lifetime", "iterations"), [(86_400, 0), (1, 1)])
def test_a_job_that_lasts_or_makes_headway_outlives_any_number_of_losses(lifetime, iterations):
    node = OneNode()
    job = node.submit(workers="1:1")
    for loss in range(50):
        progress = Progress(call=0, rounds=loss * iterations, iterations=None, workers=1)
        node.cluster.from_workers.worker_advanced(node.starts[-1], progress)
        node.wait(lifetime)
        node.lose()
        node.connect()
        node.wait(1)
    assert (job.state, len(node.starts)) == ("running", 51)
