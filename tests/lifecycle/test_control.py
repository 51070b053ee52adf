"""The rules of dependencies, holds, requeues and updates, on the real state machine."""

import pytest
from lifecycle.test_arrays import Bench

from shoal.controller.api.visibility import public_reason
from shoal.controller.api.why import why_not_eligible
from shoal.errors import Forbidden, JobRejected
from shoal.records.control import Changes
from shoal.records.dependencies import dependencies_of
from shoal.records.jobs import JobSpec
from shoal.scheduler import Policy
from shoal.scheduler.policy import Queue, Share


class Desk(Bench):
    """A `Bench` that takes dependencies and users' orders."""

    def submit(self, **fields):
        spec = JobSpec(command=("x",), **fields)
        job = self.cluster.submit(self.now, self.store.last_job_number() + 1, "ana", spec)
        self.cluster.await_jobs(self.now, job, [self.job(d.job) for d in dependencies_of(spec)])
        self.advance()
        return job.id

    def job(self, job):
        self.cluster.arrays.make(self.now, job)
        return self.cluster.jobs.get(job) or self.store.job(job)

    def hold(self, job, is_held=True):
        self.cluster.control.set_held(self.now, job, is_held, "ana")
        self.advance()

    def requeue(self, job):
        self.cluster.control.requeue(self.now, job, "ana")
        self.advance()

    def update(self, job, is_admin=False, **changes):
        self.cluster.control.update(self.now, job, Changes(**changes), "ana", is_admin=is_admin)
        self.advance()


@pytest.fixture
def desk(tmp_path):
    made = []
    yield lambda *args: made.append(Desk(tmp_path, *args)) or made[0]
    made[0].store.close()


@pytest.mark.parametrize("is_late", [False, True], ids=["before its end", "after its end"])
@pytest.mark.parametrize(
    ("ending", "met"),
    [
        ("succeeded", ["after", "after_any"]),
        ("failed", ["after_any", "after_failure"]),
        ("cancelled", ["after_any", "after_failure"]),
    ],
)
def test_each_condition_for_each_ending(desk, ending, met, is_late):
    d = desk(4)
    first = d.submit()

    def end():
        if ending == "cancelled":
            d.cancel(first)
        d.end(first, code=int(ending != "succeeded"))

    if is_late:
        end()
    waiting = {
        flag: d.submit(**{flag: (first,)}) for flag in ("after", "after_any", "after_failure")
    }
    if not is_late:
        assert d.started == [first]
        d.restart()
        end()
    for flag, job in waiting.items():
        assert d.state(job) == ("running" if flag in met else "cancelled")
        assert public_reason(d.job(job).reason) == d.job(job).reason


def test_a_failure_cancels_a_chain_longer_than_the_stack_is_deep(desk):
    d = desk(1)
    chain = [d.submit()]
    for _ in range(1500):
        chain.append(d.submit(after=(chain[-1],)))
    d.end(chain[0], code=1)
    assert not d.cluster.jobs
    assert d.started == chain[:1]
    assert d.job(chain[-1]).reason.endswith(f"{chain[-2]} to succeed, and that was cancelled")


def test_a_condition_that_was_met_needs_no_record_of_its_job(desk):
    d = desk(2)
    early, late = d.submit(), d.submit()
    last = d.submit(after=(early, late))
    d.end(early)
    assert d.store.delete_jobs(d.now + 1, 10) == 1
    d.restart()
    assert why_not_eligible(d.job(last)).message == f"it waits for job {late} to succeed."
    d.end(late)
    assert d.state(last) == "running"


def test_a_job_that_is_cancelled_while_it_waits_is_forgotten(desk):
    d = desk(1)
    first = d.submit()
    waiting = d.submit(after=(first,), after_any=(first,))
    d.cancel(waiting)
    d.end(first)
    assert [e.type for e in d.store.events(waiting, 0, 9)] == ["job_submitted", "job_cancelled"]


def test_conditions_on_an_array_and_on_an_element_far_down_it(desk):
    d = desk(8)
    array = d.submit(array="0-2%1")
    whole, rescue = d.submit(after=(array,)), d.submit(after_failure=(array,))
    one = d.submit(after=(f"{array}_2",), array="0-1")
    d.end(f"{array}_0", code=1)
    assert (d.state(whole), d.state(rescue), d.state(one)) == ("cancelled", "queued", "queued")
    d.restart()
    d.finish()
    assert d.started[:3] == [f"{array}_{index}" for index in range(3)]
    assert sorted(d.started[3:]) == [rescue, f"{one}_0", f"{one}_1"]


def test_an_array_that_waits_in_vain_takes_its_elements_waiters_with_it(desk):
    d = desk(1)
    first = d.submit()
    array = d.submit(array="0-999", after=(first,))
    last = d.submit(after=(f"{array}_900",))
    d.end(first, code=1)
    assert (d.state(array), d.state(last), d.started) == ("cancelled", "cancelled", [first])


def test_a_held_job_blocks_nobody_and_keeps_its_turn(desk):
    d = desk(2)
    running = d.submit()
    wide = d.submit(min_workers=2, max_workers=2)
    small = d.submit()
    assert d.state(small) == "queued"
    d.hold(wide)
    assert d.state(small) == "running"
    later = d.submit()
    d.hold(wide, False)
    d.end(running)
    d.end(small)
    assert (d.state(wide), d.state(later)) == ("running", "queued")


def test_the_elements_of_a_held_array_can_be_released_one_by_one(desk):
    d = desk(8)
    array = d.submit(array="0-4%2")
    d.hold(array)
    d.finish()
    d.hold(f"{array}_4", False)
    d.restart()
    d.finish()
    assert d.started == [f"{array}_{index}" for index in (0, 1, 4)]
    d.hold(array, False)
    d.finish()
    assert (d.state(array), len(d.started)) == ("succeeded", 5)


def test_a_requeue_of_an_array_runs_its_running_elements_again(desk):
    d = desk(2)
    array = d.submit(array="0-1")
    d.requeue(array)
    assert d.stopped == [f"{array}_0", f"{array}_1"]
    for element in d.stopped:
        d.end(element, code=143)
    d.finish()
    assert (d.state(array), len(d.started)) == ("succeeded", 4)


def test_a_new_priority_reorders_and_a_new_limit_counts_from_the_start(desk):
    d = desk(1)
    running, _, last = d.submit(time_limit=10.0), d.submit(), d.submit()
    d.update(running, is_admin=True, time_limit=100.0)
    d.advance(50)
    assert not d.stopped
    d.update(running, time_limit=20.0)
    assert d.stopped == [running]
    d.update(last, priority=1)
    d.end(running, code=143)
    assert d.started == [running, last]


def test_only_an_admin_may_extend_a_run_on_a_reserved_node(desk):
    d = desk(2)
    running = d.submit(time_limit=10.0)
    d.update(running, time_limit=20.0)
    d.submit(min_workers=2, max_workers=2)
    with pytest.raises(Forbidden, match="reserved for job"):
        d.update(running, time_limit=30.0)
    assert d.job(running).request.time_limit == 20
    d.update(running, is_admin=True, time_limit=30.0)
    assert d.store.job(running).spec.time_limit == 30


def test_a_job_counts_once_against_its_queue_and_moves_only_where_there_is_room(desk):
    share = {"": Share(percent=50)}
    leaves = tuple(Queue(path=name, shares=share, max_jobs=1) for name in "ab")
    d = desk(4, Policy(root=Queue(path="", children=leaves)))
    held, running = d.submit(queue="a", hold=True), d.submit(queue="b")
    d.update(held, priority=2)
    with pytest.raises(JobRejected, match="takes at most 1 job"):
        d.update(held, queue="b")
    with pytest.raises(JobRejected, match="is running"):
        d.update(running, queue="a")
    d.end(running)
    d.update(held, queue="b")
    d.restart()
    assert (d.job(held).request.queue, d.job(held).request.priority) == ("b", 2)
    assert d.state(d.submit(queue="a")) == "running"


def test_an_array_still_counts_its_elements_after_an_update(desk):
    queue = Queue(path="default", shares={"": Share(percent=100)}, max_jobs=10)
    d = desk(1, Policy(root=Queue(path="", children=(queue,))))
    array = d.submit(array="0-9%1")
    d.update(array, priority=1)
    with pytest.raises(JobRejected, match="has 10"):
        d.submit()
    d.cluster.arrays.cancel_unmade(d.now, array)
    d.advance()
    assert d.state(d.submit(array="0-8")) == "queued"
