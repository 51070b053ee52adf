"""A step of the wall clock changes no duration, and the times that users see follow the clock."""

import json
import sqlite3
import time
from contextlib import closing

import pytest
from support.cli import wait_until
from support.clock import SteppedClock

from shoal.display.descriptions import elapsed

HOUR = 3600
SLACK = 600  # far more than a slow machine needs, and far less than any step
UNTIL_GO = "while [ ! -e go ]; do sleep 0.01; done"
NODE = "[nodes.n]\ncpus = 4"


@pytest.fixture
def clock(tmp_path):
    return SteppedClock(tmp_path)


def cpu_seconds(cluster, **period):
    return sum(usage.cpu_hours for usage in cluster.client.usage(**period)) * HOUR


def assert_shown_at(cluster, job, moment):
    status = cluster.client.status(job)
    times = [status.submitted_at, status.started_at, status.finished_at or status.started_at]
    times += [event.time for event in cluster.client.events(job)]
    assert times == pytest.approx([moment] * len(times), abs=SLACK)


def test_a_step_forward_ends_no_job_and_bills_nothing_even_across_a_restart(up, clock):
    cluster = up(NODE, env=clock.env)
    job = cluster.submit(UNTIL_GO, time_limit=HOUR)
    cluster.await_running(job)
    for disturb in (lambda: None, cluster.restart):
        clock.step(5 * HOUR)
        disturb()
        cluster.wait(cluster.submit("true"))
        assert [worker.leaving for worker in cluster.running(job)] == [None]
        assert cpu_seconds(cluster) < SLACK
        assert_shown_at(cluster, job, time.time() + clock.offset)
    (cluster.directory / "go").touch()
    assert cluster.wait(job).state == "succeeded"
    assert cpu_seconds(cluster, since=time.time() + clock.offset - HOUR) > 0


def test_a_step_back_delays_no_limit_or_grace(up, clock):
    cluster = up(f"{NODE}\n[preemption]\ngrace = 1", env=clock.env)
    job = cluster.submit("trap '' TERM; sleep 600", time_limit=3)
    wait_until(lambda: cluster.client.status(job).started_at)
    clock.step(-2 * HOUR)
    cluster.submit("true")
    status = cluster.wait(job)
    assert "time limit" in status.reason
    assert 3 <= status.finished_at - status.started_at < SLACK
    assert 3 <= cpu_seconds(cluster) < SLACK
    assert cluster.client.events(job)[-1].time == pytest.approx(status.finished_at, abs=0.01)


def test_a_corrected_clock_is_shown_at_once_and_leaves_history_alone(up, clock):
    clock.step(-24 * HOUR)
    cluster = up(NODE, env=clock.env)
    ended = cluster.wait(cluster.submit("true")).id
    running = cluster.submit("sleep 600", time_limit=HOUR)
    cluster.await_running(running)
    waiting = cluster.submit("true", cpus=4)
    assert "h" not in elapsed(cluster.client.status(running))  # by a client whose clock is right
    clock.step(24 * HOUR)
    assert_shown_at(cluster, running, time.time())
    assert_shown_at(cluster, ended, time.time() - 24 * HOUR)
    estimate = cluster.client.why(waiting).estimated_start
    assert estimate == pytest.approx(time.time() + HOUR, abs=SLACK)


def test_a_step_forward_deletes_no_history(up, clock):
    cluster = up(NODE, env=clock.env)
    job = cluster.wait(cluster.submit("true")).id
    clock.step(365 * 24 * HOUR)
    cluster.restart()  # which looks for expired jobs
    cluster.wait(cluster.submit("true"))
    assert cluster.client.status(job).state == "succeeded"


@pytest.mark.parametrize(("step", "counted"), [(5 * HOUR, 5 * HOUR), (-5 * HOUR, 0)])
def test_across_a_reboot_the_wall_clock_counts_but_never_backwards(up, clock, step, counted):
    cluster = up(NODE, env=clock.env)
    job = cluster.submit("sleep 600")
    cluster.await_running(job)
    cluster.kill()
    with closing(sqlite3.connect(cluster.home / "shoal.db")) as db, db:
        (anchor,) = db.execute("SELECT value FROM settings WHERE name = 'clock'").fetchone()
        anchor = json.dumps(json.loads(anchor) | {"boot": "an earlier one"})
        db.execute("UPDATE settings SET value = ? WHERE name = 'clock'", [anchor])
    clock.step(step)
    cluster.start()
    assert counted < cluster.client.status(job).worker_seconds < counted + SLACK
    assert_shown_at(cluster, cluster.wait(cluster.submit("true")).id, time.time() + step)
