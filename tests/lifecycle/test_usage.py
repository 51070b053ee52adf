"""Usage accounting: what users are charged, and how past usage orders them within a queue."""

import math

import pytest
from support.simulation import Simulation

from shoal.controller.storage import usage
from shoal.lifecycle import Charge, Cluster, Settings, StartWorker
from shoal.records.jobs import Exit
from shoal.records.nodes import NodeSpec
from shoal.resources import Resources
from shoal.scheduler import Policy, Scheduler
from shoal.scheduler.policy import Queue, Share
from shoal.submit.submission import describe_job

HOUR = 3600


def policy(half_life):
    leaf = Queue(path="default", shares={"": Share(percent=100)}, usage_half_life=half_life)
    return Policy(root=Queue(path="", children=(leaf,)))


class SharedCluster:
    """A cluster of 4 CPUs and a GPU on which users run jobs. It is idle between method calls."""

    def __init__(self, half_life, readings=(), now=0.0):
        self.cluster = Cluster(Scheduler(policy(half_life)), Settings())
        self.cluster.set_node(NodeSpec(name="n", resources=Resources.of(4, 0, 1)), usable=True)
        self.now, self.jobs, self.readings, self.charges = now, 0, [], []
        for reading in readings:
            self.cluster.meters.restore(reading)

    def run(self, user, seconds, cpus=4, **flags):
        self._submit(user, cpus=cpus, **flags)
        self._finish_one(seconds)

    def order(self, *users):
        """Submit a job that fills the cluster for each user, and return the users as served."""
        self.now += 1
        for user in users:
            self._submit(user, cpus=4)
        return [self._finish_one(0) for _ in users]

    def _submit(self, user, **flags):
        self.jobs += 1
        self.cluster.submit(self.now, self.jobs, user, describe_job(["train"], **flags))

    def _finish_one(self, seconds):
        effects = self.cluster.advance(self.now)
        (start,) = (action for action in effects.actions if isinstance(action, StartWorker))
        user = self.cluster.jobs[start.worker.job].request.user
        self.now += seconds
        self.cluster.worker_reported(self.now, start.worker, 7, None, Exit(code=0))
        for each in [effects, *([self.cluster.advance(self.now)] if seconds else [])]:
            self.readings += each.readings
            self.charges += each.charges
        return user


def test_without_a_half_life_the_first_to_come_is_served_first():
    shared = SharedCluster(None)
    shared.run("ana", HOUR)
    assert shared.order("ana", "bo") == ["ana", "bo"]


@pytest.mark.parametrize(("recent", "first"), [(0.12, "bo"), (0.13, "ana")])
def test_usage_decays_by_half_in_each_half_life(recent, first):
    """Three half-lives later, a second of ana's weighs an eighth of a second."""
    shared = SharedCluster(HOUR)
    shared.run("ana", 1)
    shared.now += 3 * HOUR
    shared.run("bo", recent)
    assert (
        shared.order("cy", "ana", "bo")[:2] == shared.order("bo", "ana", "cy")[:2] == ["cy", first]
    )


def test_use_is_the_largest_share_of_any_resource():
    shared = SharedCluster(100 * HOUR)
    shared.run("ana", 100, cpus=0.1, gpus=1)
    shared.run("bo", 150, cpus=2)
    assert shared.order("ana", "bo") == ["bo", "ana"]


def test_past_usage_outlasts_the_controller_and_predates_the_setting():
    before = SharedCluster(None)
    before.run("ana", HOUR)
    after = SharedCluster(HOUR, before.readings, before.now)
    assert after.order("ana", "bo") == ["bo", "ana"]
    after.cluster.configure(policy(None))
    assert after.order("ana", "bo") == ["ana", "bo"]


def test_a_charge_is_spread_over_its_hours():
    shared = SharedCluster(None, now=0.5 * HOUR)
    shared.run("ana", 2 * HOUR, cpus=3, gpus=1)
    assert shared.charges == [Charge("default", "ana", 1800, 9000, Resources.of(3, 0, 1))]
    for since, until, hours in [(0, 9e9, 2), (0, HOUR, 0.5), (1.9 * HOUR, 2.1 * HOUR, 1.5)]:
        (found,) = usage.total_by_user_and_queue(
            usage.by_hour(shared.charges), usage.hours_between(since, until)
        )
        assert (found.cpu_hours, found.gpu_hours) == (3 * hours, hours)


@pytest.mark.parametrize("seed", range(4))
def test_the_hours_billed_are_those_that_jobs_held_whatever_went_wrong(seed):
    sim = Simulation(seed)
    try:
        for _ in range(1500):
            sim.step()
        sim.heal()
        while not sim.is_idle:
            sim.step()
        jobs = [sim.store.job(job) for job in sim.checker.events]
        jobs = [job for job in jobs if not job.array]  # which has the sum of its elements
        held = math.fsum(job.worker_seconds * job.spec.resources.cpus for job in jobs)
        billed = math.fsum(entry.cpu_seconds for entry in sim.store.usage(range(10**6)))
        assert billed == pytest.approx(held)
        assert held > 0
    finally:
        sim.close()
