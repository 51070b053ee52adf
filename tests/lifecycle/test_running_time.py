"""A job's first start and total running time, over its runs and a restart of the controller."""

from contextlib import closing

import pytest
from lifecycle.test_control import Desk
from msgspec.structs import replace

from shoal.controller.unix_time import convert_ended_job


@pytest.fixture
def desk(tmp_path):
    desk = Desk(tmp_path, 1)
    with closing(desk.store):
        yield desk


@pytest.fixture
def requeued(desk):
    """A job that waited for 2 s, ran for 5 s, and has waited again for 12 s."""
    job = desk.submit(hold=True)
    desk.advance(2)
    desk.hold(job, False)
    desk.advance(5)
    desk.hold(job)
    desk.requeue(job)
    desk.end(job, 143)
    desk.advance(12)
    desk.restart()
    return job


def times(desk, job):
    found = desk.job(job)
    return found.first_started_at, found.started_at, found.running_seconds(desk.now)


def test_waits_are_left_out_and_runs_add_up(desk, requeued):
    assert times(desk, requeued) == (2, None, 5)
    desk.hold(requeued, False)
    desk.advance(3)
    assert times(desk, requeued) == (2, 19, 8)
    desk.end(requeued)
    desk.advance(100)
    assert times(desk, requeued) == pytest.approx((2, 19, 8), abs=0.1)
    assert convert_ended_job(desk.job(requeued), 60).first_started_at == pytest.approx(62, abs=0.1)


def test_a_job_that_is_cancelled_while_it_waits_keeps_what_it_ran(desk, requeued):
    desk.cancel(requeued)
    assert desk.job(requeued).running_seconds(desk.now) == 5


def test_a_job_that_an_earlier_release_ended_has_the_time_of_its_last_run(desk):
    job = desk.submit()
    desk.advance(4)
    desk.end(job)
    assert replace(desk.job(job), run_seconds=0.0).running_seconds(99) == pytest.approx(4)
