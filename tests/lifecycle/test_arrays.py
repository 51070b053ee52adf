"""The rules of arrays, on the real state machine and database, with no processes."""

import random
import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from shoal.controller.storage.store import Store
from shoal.errors import InvalidArgument, JobRejected
from shoal.lifecycle import Cluster, Settings, StartWorker, StopWorker
from shoal.lifecycle.arrays import WINDOW
from shoal.protocol.home import Home
from shoal.records.arrays import MAX_ELEMENTS, format_array, parse_array
from shoal.records.jobs import Exit, JobSpec, JobState
from shoal.records.nodes import NodeSpec
from shoal.resources import Resources
from shoal.scheduler import Policy, Scheduler
from shoal.scheduler.policy import Queue, Share


class Bench:
    """A cluster of one node, whose workers start at once and end when they are told to."""

    def __init__(self, directory, cpus, policy=None):
        self.home = Home(directory)
        self.store = Store(self.home, durable=False)
        self.now, self.cpus, self.policy = 0.0, cpus, policy or Policy()
        self.running, self.started, self.stopped = [], [], []
        self.restart()

    def restart(self):
        self.cluster = Cluster(Scheduler(self.policy), Settings())
        self.cluster.set_node(NodeSpec(name="n", resources=Resources.of(self.cpus)), usable=True)
        for job in self.store.unfinished_jobs():
            self.cluster.restore(job)
        self.advance()

    def advance(self, seconds=0.0):
        self.now += seconds
        while (effects := self.cluster.advance(self.now)).jobs:
            self.store.commit(effects)
            for action in effects.actions:
                if isinstance(action, StartWorker):
                    self.running.append(action.worker)
                    self.started.append(action.worker.job)
                    self.cluster.worker_reported(self.now, action.worker, 1, 2000, None)
                elif isinstance(action, StopWorker):
                    self.stopped.append(action.worker.job)

    def submit(self, **fields):
        spec = JobSpec(command=("x",), **fields)
        job = self.cluster.submit(self.now, self.store.last_job_number() + 1, "ana", spec)
        self.advance()
        return job.id

    def end(self, job, code=0):
        for worker in [each for each in self.running if each.job == job]:
            self.running.remove(worker)
            self.cluster.worker_reported(self.now, worker, None, None, Exit(code=code))
        self.advance()

    def cancel(self, job):
        self.cluster.cancel(self.now, job, "cancelled by ana")
        self.advance()

    def finish(self):
        while self.running:
            self.end(self.running[0].job)

    def state(self, job):
        return self.store.job(job).state


@pytest.fixture
def bench(tmp_path):
    made = []
    yield lambda *args: made.append(Bench(tmp_path, *args)) or made[0]
    made[0].store.close()


@pytest.mark.parametrize(
    ("text", "indices", "limit"),
    [
        ("0-3%2", (0, 1, 2, 3), 2),
        ("1,3,8-20:4", (1, 3, 8, 12, 16, 20), None),
        ("7, 2,2-3", (2, 3, 7), None),
        ("5", (5,), None),
    ],
)
def test_indices_are_parsed_and_written_back(text, indices, limit):
    assert parse_array(text) == parse_array(format_array(indices, limit)) == (indices, limit)


@pytest.mark.parametrize(
    "text",
    ["", "a", "3-1", "1-", "-1", "1,,2", "0-9:0", "0-9%0", "0-9%", "1%2%3", "1_0", "1000000000",
     f"0-{MAX_ELEMENTS}", "0-999999999999999999", "0-99999," * 1000],
    ids=lambda text: text[:24],
)  # fmt: skip
def test_bad_indices_are_refused(text):
    with pytest.raises(InvalidArgument, match="array"):
        JobSpec(command=("x",), array=text)


def test_a_large_array_makes_only_a_window_and_stores_its_spec_once(bench):
    b = bench(4)
    b.submit(array="0-9999", environment={"KEY": "a secret value"})
    assert b.started == ["1_0", "1_1", "1_2", "1_3"]
    assert len(b.cluster.jobs) == 1 + 4 + WINDOW
    with closing(sqlite3.connect(b.home.database)) as db:
        assert "".join(db.iterdump()).count(b"a secret value".hex().upper()) == 1


def test_an_array_keeps_its_turn_past_its_window(bench):
    b = bench(2)
    b.submit(array=f"0-{WINDOW + 9}")
    b.submit()
    b.finish()
    assert b.started == [f"1_{index}" for index in range(WINDOW + 10)] + ["2"]


def test_an_array_at_its_limit_blocks_nobody(bench):
    b = bench(4)
    b.submit(array="0-9%2")
    b.submit()
    assert b.started == ["1_0", "1_1", "2"]


def test_each_element_has_the_whole_time_limit(bench):
    b = bench(8)
    b.submit(array="0-23", time_limit=3.0)
    for _ in range(3):
        b.advance(2.0)
        b.cluster.scheduler.explain("1_23", b.now)  # several limits end at the same moment
        for worker in list(b.running):
            if worker.job != "1_20":
                b.end(worker.job)
    b.advance(2.0)
    assert b.stopped == ["1_20"]
    b.end("1_20", 143)
    assert b.store.job("1").reason == "1 of its 24 elements failed, first 1_20"


def test_an_element_is_a_gang_with_its_own_restarts(bench):
    b = bench(4)
    b.submit(array="0-1", min_workers=2, max_workers=2, max_restarts=1)
    b.end("1_0", 1)
    b.end("1_1", 1)
    b.advance(60)  # past the delay before a restart
    b.restart()
    b.finish()
    assert Counter(b.started) == {"1_0": 4, "1_1": 4}
    assert b.state("1") is JobState.SUCCEEDED


def test_an_element_is_cancelled_before_it_is_made(bench):
    b = bench(1)
    b.submit(array="0-4%1")
    b.cancel("1_3")
    b.cancel("1_3")
    b.restart()
    b.finish()
    assert b.started == ["1_0", "1_1", "1_2", "1_4"]
    assert b.store.job("1").array.ended == {JobState.SUCCEEDED: 4, JobState.CANCELLED: 1}


def test_a_cancelled_array_ends_after_its_running_elements_and_starts_no_more(bench):
    b = bench(2)
    b.submit(array="0-999")
    b.cancel("1")
    b.restart()
    assert b.state("1") is JobState.RUNNING
    b.finish()
    assert (b.started, b.stopped) == (["1_0", "1_1"],) * 2
    assert b.state("1") is JobState.CANCELLED
    assert not b.cluster.jobs


def test_every_unfinished_element_counts_towards_max_jobs(bench):
    queue = Queue(path="default", shares={"": Share(percent=100)}, max_jobs=10)
    b = bench(1, Policy(root=Queue(path="", children=(queue,))))
    with pytest.raises(JobRejected, match="11 elements each count"):
        b.submit(array="0-10%1")
    b.submit(array="0-9%1")
    b.restart()
    with pytest.raises(JobRejected, match="has 10"):
        b.submit()
    b.end("1_0")
    assert b.submit() == "2"


def test_a_held_element_leaves_its_place_and_a_held_array_starts_nothing(bench):
    b = bench(1)
    b.submit(array="0-3%2")

    def hold(job, is_held):
        b.cluster.control.set_held(b.now, job, is_held, "ana")
        b.advance()

    hold("1_1", True)
    b.end("1_0")
    hold("1", True)
    b.end("1_2")
    b.restart()
    assert b.started == ["1_0", "1_2"]
    hold("1", False)
    b.finish()
    assert b.started == ["1_0", "1_2", "1_1", "1_3"]


def test_an_old_array_is_deleted_whole(bench):
    b = bench(2)
    for _ in range(2):
        b.submit(array="0-2")
        b.submit()
    b.finish()
    while b.store.delete_jobs(b.now + 1, 100):
        pass
    with closing(sqlite3.connect(b.home.database)) as db:
        for table in "jobs", "elements", "specs", "workers", "events":
            assert db.execute(f"SELECT * FROM {table}").fetchall() == []


@pytest.mark.parametrize("seed", range(8))
def test_no_element_runs_twice_or_past_the_limit_whatever_happens(bench, seed):
    rng = random.Random(seed)
    b, limit, cancelled = bench(rng.randint(1, 8)), rng.randint(1, 6), set()
    b.submit(array=f"0-39%{limit}")
    while b.running:
        assert len(b.running) <= limit
        if (draw := rng.random()) < 0.2:
            b.restart()
        elif draw < 0.3:
            cancelled.add(victim := f"1_{rng.randrange(40)}")
            b.cancel(victim)
        else:
            b.end(rng.choice(b.running).job, rng.choice([0, 0, 1]))
    assert len(b.started) == len(set(b.started))
    assert {*b.started, *cancelled} == {f"1_{index}" for index in range(40)}
    assert b.store.job("1").array.ended == Counter(b.store.element_states("1").values())
    assert not b.cluster.jobs
