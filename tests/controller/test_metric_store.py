"""How the reports of a job's processes become its series, in a real database."""

import math
import random
from contextlib import closing

import pytest

from shoal.controller.storage.metrics import Report
from shoal.controller.storage.store import Store
from shoal.protocol.home import Home
from shoal.records.metrics import MAX_NAMES, MAX_POINTS, MIN_POINTS, Logged, thinned
from shoal.training.metrics.pending import Pending


@pytest.fixture
def store(tmp_path):
    with closing(Store(Home(tmp_path), durable=False)) as store:
        ended = [(1, 10.0), (2, 20.0)]
        store._write("INSERT INTO jobs VALUES (?, 'ann', 'default', 'succeeded', ?, '')", *ended)
        yield store


def send(store, points, *, slot=0, process=None, at=100.0, counted=False, job="1", name="loss"):
    logged = Logged(name, [(step, value, 0.0) for step, value in points.items()], counted)
    return store.add_metrics([Report(job, slot, 0, process or f"p{slot}", at, [logged])])[0]


def stored(store, job="1"):
    (series,) = store.metrics(job, ["loss"], MAX_POINTS)
    assert series.steps == sorted(set(series.steps))
    return dict(zip(series.steps, series.values, strict=True))


def test_a_resumed_worker_replaces_the_steps_that_it_repeats(store):
    send(store, {0: 9.0, 1: 8.0, 2: 7.0, 3: 6.0})
    send(store, {1: 0.8, 2: 0.7}, process="restarted")
    assert stored(store) == {0: 9.0, 1: 0.8, 2: 0.7, 3: 6.0}
    assert store.latest_metrics("1") == {"loss": 0.7}


@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_of_a_gang_the_first_rank_counts_in_any_order(store, order, counted):
    for at, steps in ((100, (0, 1)), (101, (2, 3)), (200, (4, 5))):
        for slot in order:
            send(store, {s: 10.0 * slot + s for s in steps}, slot=slot, at=at, counted=counted)
    assert stored(store) == {step: step for step in range(6)}
    assert store.latest_metrics("1") == {"loss": 5}


def test_survivors_fill_in_for_a_first_worker_that_died(store):
    send(store, {0: 1.0})
    send(store, {0: 5.0, 1: 2.0}, slot=1)
    assert (stored(store), store.latest_metrics("1")) == ({0: 1.0, 1: 2.0}, {"loss": 2.0})


def test_values_without_steps_go_on_after_a_restart_and_may_be_sent_twice(store):
    send(store, {0: 1.0, 1: 2.0}, counted=True)
    for _ in range(2):
        send(store, {0: 3.0}, process="restarted", counted=True)
    send(store, {0: 4.0}, slot=1, at=200, counted=True)
    assert stored(store) == {0: 1.0, 1: 2.0, 2: 3.0, 3: 4.0}


def test_a_report_that_an_outage_delayed_is_not_appended_again(store):
    send(store, {0: 0.0}, counted=True)
    send(store, {1: 11.0, 2: 12.0}, slot=1, at=130, counted=True)
    send(store, {1: 1.0}, at=101, counted=True)
    send(store, {2: 2.0}, at=130, counted=True)
    assert stored(store) == {0: 0.0, 1: 1.0, 2: 2.0}


def test_names_past_the_limit_are_refused_for_that_job_alone(store):
    assert [send(store, {0: 1.0}, name=f"n{i}") for i in range(MAX_NAMES)] == [[]] * MAX_NAMES
    assert send(store, {0: 1.0}) == ["loss"]
    assert send(store, {1: 1.0}, name="n0") == send(store, {0: 1.0}, job="1_3") == []


def test_metrics_are_deleted_with_their_job_and_stay_so(store):
    for job in ("1", "1_3", "2"):
        send(store, {0: 1.0}, job=job)
    assert store.delete_jobs(ended_before=15, limit=10) == 1
    send(store, {1: 1.0})
    assert store._read("SELECT job FROM series") == [("2",)]
    assert store._read("SELECT count(*) FROM points") == [(1,)]


@pytest.mark.parametrize("per_report", [700, 20_000])
def test_a_long_series_keeps_its_spikes_its_ends_and_an_even_density(store, per_report):
    noise, pending, count = random.Random(1), Pending(), 40_000
    odd = {777: 50.0, 20_001: -50.0, 30_003: math.nan, 35_005: math.inf}
    for step in range(count):
        pending.add("loss", odd.get(step, noise.random()), None, 0.0)
        if (step + 1) % per_report == 0 or step == count - 1:
            store.add_metrics([Report("1", 0, 0, "p", 100.0, pending.take().logged(0.0))])
    found = stored(store)
    assert [found[step] for step in odd] == [50.0, -50.0, "NaN", "Infinity"]
    assert (min(found), max(found)) == (0, count - 1)
    assert len(found) <= MAX_POINTS
    assert all(sum(step // 4000 == tenth for step in found) >= 25 for tenth in range(10))


@pytest.mark.parametrize("seed", range(30))
def test_thinning_keeps_its_limit_and_the_extremes_for_any_steps(seed):
    draw = random.Random(seed)
    span, limit = 2 ** draw.randint(9, 53), draw.randint(MIN_POINTS, 200)
    points = {
        draw.randint(-span, span): (draw.choice([draw.random(), math.nan]), 0.0) for _ in range(400)
    }
    kept = thinned(points, limit)
    finite = sorted((value, step) for step, (value, _) in points.items() if value == value)
    assert len(kept) <= limit
    assert {min(points), max(points), finite[0][1], finite[-1][1]} <= kept.keys()


def test_a_report_is_bounded_and_ends_with_the_latest_value():
    pending = Pending()
    for name in range(MAX_NAMES):
        for step in (*range(100), 41):
            assert pending.add(str(name), float(step), step, 1.0)
    assert not pending.add("one more", 0.0, 0, 1.0)
    logged = pending.take().logged(3.0)
    assert sum(len(each.points) for each in logged) <= 10_000
    assert [each.points[-1] for each in logged] == [(41, 41.0, 2.0)] * MAX_NAMES
