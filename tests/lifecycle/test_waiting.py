"""Waiting for starts, elements, namesakes and times, and a requeue after the end."""

import random
from collections import Counter
from contextlib import suppress

import pytest
from lifecycle.test_control import Desk
from msgspec.structs import replace

from shoal.controller.api import arrays
from shoal.controller.api.why import why_not_eligible
from shoal.errors import InvalidArgument, JobRejected
from shoal.lifecycle.arrays import unmade_element
from shoal.lifecycle.dependencies import check_dependencies
from shoal.lifecycle.revival import KEPT_SECONDS
from shoal.records.arrays import base_id, index_of
from shoal.records.control import Changes
from shoal.records.dependencies import Condition, Dependency, as_fields, dependencies_of
from shoal.records.jobs import JobSpec

BATCH = {"is_batch": True, "script": b"#!/bin/sh\n", "environment": {"KEY": "secret"}}


class Waiter(Desk):
    """A `Desk` that finds the awaited jobs and their elements, as the controller does."""

    def submit(self, **fields):
        spec = JobSpec(command=("x",), **fields)
        others = self._awaited(spec)
        job = self.cluster.submit(self.now, self.store.last_job_number() + 1, "ana", spec)
        self.cluster.await_jobs(self.now, job, others)
        self.advance()
        return job.id

    def depend(self, job, *dependencies):
        changes = Changes(dependencies=dependencies)
        others = self._awaited(changes.applied_to(self.job(job).spec))
        self.cluster.control.update(self.now, job, changes, "ana", awaited=others)
        self.advance()

    def revive(self, job):
        named = self.cluster.jobs.get(job) or self.store.job(job)
        for each in self.cluster.revival.ended(named) if named else ():
            self.cluster.revival.revive(self.now, each, "requeued by ana")
        self.advance()

    def reason(self, job):
        return why_not_eligible(self.job(job)).reason

    def _awaited(self, spec):
        check_dependencies(spec)
        others = [self._find(each.job) for each in dependencies_of(spec) if each.job]
        for array in [each for each in map(self._find, spec.after_element) if each.array]:
            others += arrays.elements(array, self.cluster, self.store, 0, 10_000)
        return others

    def _find(self, job):
        return self.job(job) or unmade_element(self.job(base_id(job)), index_of(job))


@pytest.fixture
def d(tmp_path):
    made = Waiter(tmp_path, 4)
    yield made
    made.store.close()


@pytest.mark.parametrize("event", ["start", "cancel"])
def test_a_start_or_a_cancel_lets_its_follower_go(d, event):
    first = d.submit(hold=True)
    second = d.submit(after_start=(first,))
    assert not d.started
    d.hold(first, False) if event == "start" else d.cancel(first)
    assert d.started == ([first, second] if event == "start" else [second])


def test_a_delay_counts_from_the_start_and_outlasts_a_restart(d):
    first = d.submit()
    d.advance(20)
    second = d.submit(after_start=(f"{first}+60",))
    d.end(first)
    d.restart()
    assert d.cluster.next_deadline() == 60
    d.advance(39)
    assert (d.started, d.reason(second)) == ([first], "dependency")
    d.advance(1)
    assert d.started == [first, second]


def test_an_array_has_started_once_all_of_its_elements_have(d):
    array = d.submit(array="0-2%2")
    follower = d.submit(after_start=(array,))
    assert follower not in d.started
    d.end(f"{array}_0")
    assert d.started[-2:] == [f"{array}_2", follower]


@pytest.mark.parametrize("array", [None, "0-1"])
def test_nothing_starts_before_its_begin_time(d, array):
    job = d.submit(begin=100.0, array=array)
    d.restart()
    d.advance(99)
    assert (d.started, d.reason(job), d.cluster.next_deadline()) == ([], "begin_time", 100)
    d.advance(1)
    assert len(d.started) == (2 if array else 1)


def test_each_element_follows_the_one_with_its_index(d):
    first = d.submit(array="0-3%3")
    d.end("1_0")
    second = d.submit(array="0-2,7", after_element=(first,), waits_if_unmet=True)
    assert d.started[4:] == ["2_0"]
    d.restart()
    d.end("1_2")
    assert d.started[4:] == ["2_0", "2_2"]
    assert d.reason("2_7") == "dependency"  # with no counterpart, it waits for the whole array
    d.end("1_1", code=1)
    assert [d.reason(job) for job in ("2_1", "2_7")] == ["dependency_unmet"] * 2
    d.cancel(second)
    d.finish()
    assert not d.cluster.jobs


def test_elements_beyond_the_window_follow_theirs_within_their_limit(d):
    first = d.submit(array="0-199%1")
    second = d.submit(array="0-199%1", after_element=(first,))
    while d.running:
        assert len(d.running) <= 2
        d.end(d.running[0].job)
    assert all(d.started.index(f"1_{i}") < d.started.index(f"2_{i}") for i in range(200))
    assert d.job(second).state == "succeeded"


def test_namesakes_run_one_at_a_time_even_if_one_between_is_cancelled(d):
    first, second, third, fourth = (d.submit(name="a", after_namesakes=True) for _ in range(4))
    other = d.submit(name="b", after_namesakes=True)
    d.cancel(second)
    d.restart()
    assert d.started == [first, other]
    d.end(first, code=1)
    assert d.started == [first, other, third]
    d.update(fourth, name="c")
    assert d.started[-1] == fourth


def test_a_later_namesake_counts_only_while_it_runs(d):
    earlier = d.submit(name="a", hold=True)
    singleton = d.submit(name="a", after_namesakes=True)
    later, _ = d.submit(name="a"), d.submit(name="a", hold=True)
    d.cancel(earlier)
    assert d.started == [later]
    d.end(later)
    assert d.started == [later, singleton]


@pytest.mark.parametrize(
    ("codes", "waits", "state"),
    [
        ((0,), False, "running"),
        ((1,), False, "queued"),
        ((1, 0), False, "running"),
        ((1, 1), False, "cancelled"),
        ((1, 1), True, "queued"),
    ],
)
def test_one_dependency_can_be_enough(d, codes, waits, state):
    others = d.submit(), d.submit()
    job = d.submit(after=others, needs_one_dependency=True, waits_if_unmet=waits)
    for other, code in zip(others, codes, strict=False):
        d.end(other, code)
    assert (d.job(job).state, bool(d.job(job).unmet)) == (state, waits)


@pytest.mark.parametrize("array", [None, "0-1"])
def test_a_job_that_waits_in_vain_runs_once_its_dependencies_are_replaced(d, array):
    failed, running = d.submit(), d.submit()
    job = d.submit(after=(failed,), waits_if_unmet=True, array=array)
    d.end(failed, code=1)
    d.restart()
    assert d.reason(job) == "dependency_unmet"
    d.depend(job, Dependency(Condition.END, running))
    assert d.reason(job) == "dependency"
    d.depend(job)
    assert d.job(job).state == "running"
    d.finish()
    assert not d.cluster.jobs


def test_a_new_dependency_stops_the_elements_that_were_queued(d):
    gate, array = d.submit(hold=True), d.submit(array="0-5")
    d.depend(array, Dependency(Condition.END, gate))
    d.finish()
    assert len(d.started) == 4
    d.cancel(gate)
    assert len(d.started) == 6


def test_a_cycle_is_refused_with_nothing_changed(d):
    first = d.submit(hold=True, array="0-1")
    third = d.submit(after=(d.submit(after=(f"{first}_1",)),))
    for job, other in [(first, third), (third, third), (f"{first}_1", third)]:
        with pytest.raises(JobRejected, match="would wait for itself"):
            d.depend(job, Dependency(Condition.END, other))
    d.hold(first, False)
    d.finish()
    assert d.job(third).state == "succeeded"


def test_an_arrays_limit_can_be_raised_lowered_and_lifted(d):
    array = d.submit(array="0-9%1")
    d.update(array, array_limit=8)
    assert len(d.running) == 4
    d.update(array, array_limit=2)
    for _ in range(3):
        d.end(d.running[0].job)
    d.restart()
    assert len(d.running) == 2
    d.update(array, array_limit=0)
    assert len(d.running) == 4
    with pytest.raises(InvalidArgument, match="not an array"):
        d.update(d.submit(), array_limit=1)


def test_a_lifted_time_limit_stays_lifted_until_another_is_set(d):
    job = d.submit(time_limit=10.0)
    d.update(job, lifts_time_limit=True)
    d.restart()
    d.advance(100)
    assert not d.stopped
    d.update(job, time_limit=200.0)
    d.restart()
    assert d.job(job).spec.time_limit == 200
    d.advance(100)
    assert d.stopped == [job]


def test_an_ended_job_runs_again_with_its_first_environment(d):
    job = d.submit(**BATCH)
    d.end(job, code=3)
    assert d.store.job(job).spec.environment == {}
    d.revive(job)
    d.restart()
    again = d.job(job)
    assert (again.spec.environment, again.requeues, again.failure) == ({"KEY": "secret"}, 1, None)
    assert [worker.attempt for worker in d.running] == [1]
    d.end(job)
    assert (d.job(job).state, d.job(job).spec.environment) == ("succeeded", {})


def test_an_ended_job_is_forgotten_on_time_and_a_plain_one_at_once(d):
    job, plain = d.submit(**BATCH), d.submit()
    d.finish()
    assert not d.cluster.revival.ended(d.job(plain))
    assert d.cluster.next_deadline() == KEPT_SECONDS
    d.advance(KEPT_SECONDS - 1)
    assert d.cluster.revival.ended(d.job(job))
    d.advance(1)
    assert not d.cluster.revival.ended(d.job(job))


def test_a_job_that_was_cancelled_while_it_waited_cannot_come_back_ahead_of_its_turn(d):
    job = d.submit(after=(d.submit(),), **BATCH)
    d.cancel(job)
    assert not d.cluster.revival.ended(d.job(job))


def test_a_failed_element_brings_back_its_array(d):
    array = d.submit(array="0-1", **BATCH)
    d.end("1_0")
    d.end("1_1", code=1)
    assert d.job(array).state == "failed"
    d.revive("1_1")
    d.restart()
    assert [worker.job for worker in d.running] == ["1_1"]
    d.finish()
    assert (d.job(array).state, d.job(array).array.ended) == ("succeeded", {"succeeded": 2})


def test_a_cancelled_array_does_not_succeed_through_one_element(d):
    array = d.submit(array="0-9%1", **BATCH)
    d.cancel(array)
    d.finish()
    d.revive("1_0")
    d.finish()
    assert d.started == ["1_0", "1_0"]
    assert d.job(array).array.ended == {"succeeded": 1, "cancelled": 9}


def test_a_requeue_during_the_grace_of_the_time_limit_stands(d):
    job = d.submit(time_limit=10.0, **BATCH)
    d.advance(10)
    d.cluster.control.requeue(d.now, job, "ana", even_ending=True)
    d.end(job)
    assert (d.started, d.job(job).state) == ([job, job], "running")


@pytest.mark.parametrize("seed", range(10))
def test_random_waits_and_orders_leave_nothing_stuck_or_miscounted(d, seed):
    rng, jobs = random.Random(seed), [d.submit(**BATCH)]

    def dependencies():
        kinds = rng.sample([each for each in Condition if each != Condition.NAMESAKES], 2)
        delay = {Condition.START: rng.choice([0, 5])}
        asked = [Dependency(kind, rng.choice(jobs), delay.get(kind, 0)) for kind in kinds]
        return asked[: rng.randint(0, 2)]

    def submit():
        array = rng.choice([None, None, "0-2", "1-4%2"])
        fields = as_fields(dependencies()) | {"after_namesakes": rng.random() < 0.2}
        fields |= {"needs_one_dependency": rng.random() < 0.3, "waits_if_unmet": rng.random() < 0.5}
        job = d.submit(array=array, begin=rng.choice([None, d.now + 3]), **fields, **BATCH)
        jobs.extend([job, f"{job}_1"] if array else [job])

    def unfinished():
        return rng.choice([job for job in jobs if job in d.cluster.jobs] or [None])

    moves = [
        submit,
        submit,
        d.restart,
        lambda: d.advance(2),
        lambda: d.running and d.end(rng.choice(d.running).job, rng.randint(0, 1)),
        lambda: d.running and d.end(rng.choice(d.running).job),
        lambda: d.cancel(rng.choice(jobs)),
        lambda: d.revive(rng.choice(jobs)),
        lambda: (job := unfinished()) and d.depend(job, *dependencies()),
    ]
    for _ in range(60):
        with suppress(JobRejected):
            rng.choice(moves)()
        assert not any(job.is_kept_back for job in d.cluster.jobs.values() if job.holding)
    for job in list(d.cluster.jobs):
        if job in d.cluster.jobs and not d.job(job).holding:
            d.depend(job)
    d.advance(10)
    d.finish()
    assert not d.cluster.jobs
    for array in [each for each in map(d.store.job, jobs) if each and each.array]:
        ended = Counter(d.store.element_states(array.id).values())
        assert array.array.ended.get("succeeded", 0) == ended["succeeded"]
        assert array.array.ended.get("failed", 0) == ended["failed"]


def test_dependencies_survive_the_trip_through_a_spec_and_bad_ones_are_refused():
    spec = JobSpec(command=("x",), after=("1",), after_start=("2+60", "3"), after_namesakes=True)
    assert JobSpec(command=("x",), **as_fields(dependencies_of(spec))) == spec
    with pytest.raises(InvalidArgument, match="whole seconds"):
        dependencies_of(replace(spec, after_start=("2+1h",)))
    with pytest.raises(JobRejected, match="Split the array"):
        check_dependencies(replace(spec, array="0-10000", after_element=("1",)))
