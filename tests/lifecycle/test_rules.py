"""The job state machine's rules for failures, restarts, membership and checkpoints.

Each row of a table is a script of what happens to one job, and the outcome that must follow.
"""

import pytest

from shoal.errors import JobRejected
from shoal.lifecycle import AdoptWorker, Cluster, Settings, StartWorker, StopWorker
from shoal.records.jobs import Exit, Progress, WorkerId
from shoal.records.membership import Address, Commit, Presence, Reached
from shoal.records.nodes import NodeSpec
from shoal.resources import Resources
from shoal.scheduler import Scheduler
from shoal.submit.submission import describe_job

ENDINGS = {
    "succeeds": Exit(code=0),
    "crashes": Exit(code=3),
    "obeys": Exit(signal=15, signalled=True),
    "obeys-with-0": Exit(code=0, signalled=True),
}


class OneJob:
    """A job on nodes of 1 CPU each, n0 and up, whose agents start workers at once."""

    def __init__(self, nodes=3, **flags):
        self.now, self.events, self.actions = 0.0, [], []
        self.cluster = Cluster(Scheduler(), Settings(15, 30, 60))
        for index in range(nodes):
            self._set_node(f"n{index}", usable=True)
        self.job = self.cluster.submit(0.0, 1, "ana", describe_job(["train"], **flags))
        self._advance()

    def play(self, script):
        for sentence in script.split(", "):
            self._do(*sentence.split())
            self._advance()
        return self

    def worker(self, slot):
        return self.job.id_of(self.job.workers[int(slot)])

    @property
    def view(self):
        return self.cluster.view(self.job.id)

    def _do(self, *words):
        cluster, now = self.cluster, self.now
        match words:
            case "wait", seconds:
                self.now += float(seconds)
            case ("cancel",):
                cluster.cancel(now, self.job.id, "cancelled")
            case node, "goes":
                self._set_node(node, usable=False)
                cluster.node_lost(now, node, "silence")
            case node, "returns":
                self._set_node(node, usable=True)
            case slot, "loads":
                presence = Presence(call=self.view.call, ready=Address("h", 1, "m"))
                cluster.from_workers.worker_present(now, self.worker(slot), presence)
            case slot, "starts", rounds:
                start = Reached(self.view.generation, int(rounds))
                presence = Presence(call=self.view.call, ready=Address("h", 1, "m"), start=start)
                cluster.from_workers.worker_present(now, self.worker(slot), presence)
            case slot, "finishes", rounds:
                progress = Progress(call=0, rounds=int(rounds), iterations=None, workers=1)
                cluster.from_workers.worker_advanced(self.worker(slot), progress)
            case slot, "leaves":
                cluster.from_workers.worker_present(
                    now, self.worker(slot), Presence(call=0, left=True)
                )
            case slot, "skips":
                cluster.from_workers.worker_present(
                    now, self.worker(slot), Presence(call=self.view.call + 1)
                )
            case slot, "hangs":
                cluster.from_workers.worker_hung(now, self.worker(slot), "hung")
            case node, "drains":
                self._set_node(node, usable=False)
                cluster.evict(now, node)
            case slot, "commits":
                assert cluster.from_workers.accepts_checkpoint(
                    self.worker(slot), self.view.call, 9, True
                )
                commit = Commit(rounds=9, generation=self.view.generation, leader=int(slot))
                cluster.from_workers.saved(now, self.job.id, 9, commit)
            case slot, "raises":
                cluster.from_workers.worker_gave_up(
                    now, self.worker(slot), "map raised", "Traceback"
                )
            case slot, ending, "after", seconds:
                self.now += float(seconds)
                self._do(slot, ending)
            case slot, ending:
                cluster.worker_reported(now, self.worker(slot), 7, None, ENDINGS[ending])

    def _set_node(self, name, usable):
        self.cluster.set_node(NodeSpec(name=name, resources=Resources.of(1)), usable)

    def _advance(self):
        while (effects := self.cluster.advance(self.now)).jobs:
            self.events += effects.events
            self.actions += effects.actions
            for action in effects.actions:
                if isinstance(action, StartWorker):
                    self.cluster.worker_reported(self.now, action.worker, 7, 20_000, None)


def summarize(events):
    return ", ".join(
        event.type.replace("worker_", f"{event.worker} ").replace("_", " ") for event in events
    )


@pytest.mark.parametrize(
    ("flags", "script", "events"),
    [
        pytest.param(
            {"workers": 2},
            "1 crashes, 0 obeys",
            "1 failed, 0 stopped, job failed",
            id="a gang fails with its first rank",
        ),
        pytest.param(
            {"time_limit": 10},
            "0 succeeds after 10",
            "0 succeeded, job succeeded",
            id="a job that ends at its time limit has succeeded",
        ),
        pytest.param(
            {"workers": "2:2"},
            "0 loads, 1 loads, 1 skips, 1 obeys, wait 1",
            "1 failed, 1 started",
            id="a worker that is a call ahead of its job is replaced",
        ),
        pytest.param(
            {"workers": 2, "max_restarts": 1},
            "1 crashes, 0 crashes, wait 1, 0 crashes, 1 obeys, wait 1",
            "1 failed, 0 stopped, 0 started, 1 started, 0 failed, 1 stopped, 0 started, 1 started",
            id="a rank that follows its peer spends no restart",
        ),
        pytest.param(
            {"workers": 2, "max_restarts": 1},
            "0 succeeds, 1 crashes, wait 1, 1 succeeds, 0 succeeds",
            "0 succeeded, 1 failed, 0 started, 1 started, 1 succeeded, 0 succeeded, job succeeded",
            id="a gang restarts even the ranks that had finished",
        ),
        pytest.param(
            {"workers": 2},
            "n1 goes, 0 obeys, wait 1",
            "1 lost, 0 stopped, job requeued, 0 started, 1 started",
            id="the loss of a node spends no restart",
        ),
        pytest.param(
            {"workers": 3},
            "n1 goes, 0 obeys, 2 obeys, wait 99",
            "1 lost, 0 stopped, 2 stopped, job requeued",
            id="a gang does not start by halves",
        ),
        pytest.param(
            {"workers": 2, "mode": "independent"},
            "0 crashes, 1 succeeds",
            "0 failed, 1 succeeded, job failed",
            id="independent workers finish despite a failure",
        ),
        pytest.param(
            {"workers": 4, "mode": "independent"},
            "1 succeeds",
            "1 succeeded, 3 started",
            id="an independent worker starts as resources become free",
        ),
        pytest.param(
            {"workers": "2:3", "max_restarts": 1},
            "1 crashes, wait 1, 2 crashes, wait 1, 1 crashes, 0 obeys, 2 obeys",
            "1 failed, 1 started, 2 failed, 2 started, 1 failed, 0 stopped, 2 stopped, job failed",
            id="restarts are counted for each worker",
        ),
        pytest.param(
            {"workers": "1:3"},
            "n2 goes, wait 99, n2 returns",
            "2 lost, 2 started",
            id="an elastic job shrinks and grows again",
        ),
        pytest.param(
            {"workers": "3:3"},
            "n2 goes, wait 60, 0 obeys, 1 obeys",
            "2 lost, 0 stopped, 1 stopped, job requeued",
            id="an elastic job below its minimum is requeued in the end",
        ),
        pytest.param(
            {"workers": "2:2"},
            "0 loads, 1 loads, 0 commits, 1 succeeds, n0 goes, wait 1, 0 succeeds",
            "1 succeeded, 0 lost, job requeued, 0 started, 0 succeeded, job succeeded",
            id="a leader lost after the commit runs again",
        ),
        pytest.param(
            {"workers": "2:2"},
            "0 loads, 1 loads, 0 commits, 0 succeeds, n1 goes",
            "0 succeeded, 1 lost, job succeeded",
            id="a follower lost after the commit is not needed",
        ),
        pytest.param(
            {"workers": "1:1", "max_restarts": 0},
            "0 loads, 0 succeeds",
            "0 failed, job failed",
            id="exit 0 inside iterate is a failure",
        ),
        pytest.param(
            {"workers": "2:2"},
            "1 raises, 1 crashes, 0 obeys",
            "1 failed, 0 stopped, job failed",
            id="an exception in a user function is not retried",
        ),
        pytest.param(
            {"workers": "2:2"},
            "0 loads, 1 loads, 1 skips, 1 raises, 1 obeys",
            "1 failed",
            id="the last words of a worker that is being replaced do not fail the job",
        ),
        pytest.param(
            {"time_limit": 10},
            "wait 10, 0 obeys-with-0",
            "0 stopped, job failed",
            id="exit 0 on SIGTERM is no success",
        ),
        pytest.param(
            {"workers": 2, "max_restarts": 1},
            "1 crashes, cancel, 0 obeys",
            "1 failed, 0 stopped, job cancelled",
            id="a cancellation outranks a restart",
        ),
        pytest.param(
            {"workers": 2},
            "1 crashes, cancel, 0 obeys",
            "1 failed, 0 stopped, job failed",
            id="the first reason to end stands",
        ),
        pytest.param(
            {"workers": 2},
            "1 crashes, 1 crashes, 1 succeeds",
            "1 failed",
            id="a second report of one ending is ignored",
        ),
    ],
)
def test_events(flags, script, events):
    job = OneJob(**flags)
    before = len(job.events)
    assert summarize(job.play(script).events[before:]) == events


@pytest.mark.parametrize(
    ("script", "generation", "members", "broken"),
    [
        pytest.param("0 loads, 1 loads", 0, [], 0, id="those that start together wait for all"),
        pytest.param("0 loads, 1 loads, wait 30", 1, [0, 1], 0, id="but not for ever"),
        pytest.param("0 loads, wait 30", 0, [], 0, id="nothing starts below the minimum"),
        pytest.param(
            "0 loads, 1 loads, wait 30, 2 loads", 2, [0, 1, 2], 0, id="a joiner breaks nothing"
        ),
        pytest.param(
            "0 loads, 1 loads, 2 loads, 0 crashes", 2, [1, 2], 1, id="survivors go on at once"
        ),
        pytest.param(
            "0 loads, 1 loads, 2 loads, 0 crashes, 1 crashes", 3, [], 2, id="too few wait"
        ),
        pytest.param(
            "0 loads, 1 loads, wait 30, 2 crashes", 1, [0, 1], 0, id="an outsider's death is none"
        ),
        pytest.param(
            "0 loads, 1 loads, 2 loads, 2 hangs, 2 hangs, 2 obeys",
            *(2, [0, 1], 1),
            id="a hung worker that is slow to die breaks one generation only",
        ),
        pytest.param(
            "0 loads, 1 loads, 2 loads, n2 drains, 2 leaves, 2 skips, 2 obeys",
            *(2, [0, 1], 0),
            id="a leaver whose wrapper script goes on breaks none",
        ),
    ],
)
def test_generations(script, generation, members, broken):
    view = OneJob(workers="2:3").play(script).view
    assert [member.slot for member in view.members] == members
    assert (view.generation, view.broken) == (generation, broken)


TRAINING = "0 loads, 1 loads, 2 loads, 0 starts 0, 1 starts 0, 2 starts 0, 0 finishes 3"


@pytest.mark.parametrize(
    ("script", "repeated"),
    [
        ("2 crashes, 0 starts 3", 1),
        ("2 crashes, 0 starts 3, 1 starts 3, 1 crashes, 0 starts 3", 1),
        ("2 crashes, 0 starts 3, 1 starts 3, 0 finishes 4, 1 crashes, 0 starts 4", 2),
        ("2 crashes, 0 starts 3, 1 starts 3, 0 crashes, 1 starts 0", 4),
    ],
)
def test_an_iteration_that_is_interrupted_twice_counts_as_one_repeated(script, repeated):
    assert (
        OneJob(workers="1:3").play(f"{TRAINING}, {script}").job.recovery_stats.repeated == repeated
    )


def test_the_death_of_a_worker_that_the_others_have_left_behind_disturbs_nobody():
    run = OneJob(workers="1:3").play(f"{TRAINING}, n1 drains, n2 drains, 2 obeys, 0 starts 3")
    generation = run.view.generation
    run.play("0 finishes 4, 1 obeys")
    assert run.view.broken < run.view.generation == generation
    assert run.play("n1 returns, 1 loads, 0 starts 4").job.recovery_stats.repeated == 1


def test_checkpoints_come_only_from_members_and_never_go_back():
    job = OneJob(workers="2:3").play("0 loads, 1 loads, wait 30")
    first, accepts = job.worker(0), job.cluster.from_workers.accepts_checkpoint
    job.cluster.from_workers.saved(job.now, job.job.id, 5, None)
    assert accepts(first, 0, 6, False)
    assert not accepts(first, 0, 4, False)
    assert not accepts(first, 1, 6, False)
    assert not accepts(job.worker(2), 0, 6, False)
    job.play("0 crashes")
    assert not accepts(first, 0, 6, False)


def test_a_crash_loop_slows_down_and_a_healthy_run_resets_it():
    job = OneJob(max_restarts=9)
    delays = []
    for _ in range(4):
        job.play("0 crashes")
        delays.append(job.cluster.next_deadline() - job.now)
        job.play(f"wait {delays[-1] + 1e-6}")
    assert delays == pytest.approx([0.05, 0.1, 0.2, 0.4])
    assert summarize(job.play("wait 5, 0 crashes").events[-2:]) == "0 failed, 0 started"


def test_a_returning_agent_is_told_all_that_it_missed():
    job = OneJob().play("cancel")
    stray = WorkerId("9", 0, 0)
    job.cluster.node_connected(1.0, "n0", [job.worker(0), stray])
    assert job.cluster.advance(1.0).actions == [
        StopWorker("n0", stray, 1.0, 1.0),
        AdoptWorker("n0", job.worker(0)),
        StopWorker("n0", job.worker(0), 0.0, 15.0),
    ]


def test_a_job_that_can_never_fit_is_refused_with_the_numbers():
    with pytest.raises(JobRejected, match=r"4 workers of 1 CPU .* room for 3"):
        OneJob(workers=4)
