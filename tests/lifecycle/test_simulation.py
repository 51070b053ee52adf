"""Seeded simulations with faults: jobs stay safe and finish, and preemption settles."""

import math
from collections import Counter
from contextlib import contextmanager

import pytest
from support.safety import FINAL_EVENTS
from support.simulation import Simulation

from shoal.records.jobs import Mode


@contextmanager
def running(seed):
    sim = Simulation(seed)
    try:
        yield sim
    except AssertionError as error:
        error.add_note(sim.history())
        raise
    finally:
        sim.close()


def simulate(seed):
    with running(seed) as sim:
        for _ in range(2000):
            sim.step()
        sim.heal()
        for _ in range(20_000):
            if sim.is_idle:
                break
            sim.step()
        assert sim.is_idle, f"no progress without faults: {sim.cluster.jobs}"
    return sim


@pytest.mark.parametrize("seed", range(40))
def test_jobs_stay_safe_under_faults_and_end_once_they_stop(seed):
    sim = simulate(seed)
    assert len(sim.fired) >= 5, "too few kinds of fault fired for this seed to prove much"
    assert sim.checker.events
    assert all(events[-1].type in FINAL_EVENTS for events in sim.checker.events.values())


@pytest.mark.parametrize("seed", range(30))
def test_preemption_settles_among_jobs_that_never_end(seed):
    with running(seed) as sim:
        sim.jobs_end = False
        for _ in range(600):
            sim.step()
        sim.heal()
        # Longer than any time limit, grace or timeout, so that nothing else can be pending.
        quiet_since, events = sim.now, 0
        while sim.now < quiet_since + 20:
            sim.step()
            # After lost nodes, a start may be put off for longer than that.
            is_starting = any(job.pending() for job in sim.cluster.jobs.values())
            if events != (events := sum(map(len, sim.checker.events.values()))) or is_starting:
                quiet_since = sim.now
            assert sim.now < 300, "jobs keep preempting each other"
        assert sim.cluster.next_deadline() == math.inf, "a cluster at rest does not sleep"
        scheduler = sim.cluster.scheduler
        assert all(scheduler.explain(j, sim.now).reason != "preempting" for j in sim.cluster.jobs)


def test_the_simulation_reaches_every_fault_and_outcome():
    seen = Counter()
    for seed in range(12):
        sim = simulate(seed)
        seen += sim.fired + sim.checker.seen
    with running(0) as sim:
        faults = [fault.__name__ for fault in sim.faults]
    assert seen.keys() >= {
        *faults,
        *((mode, ending) for mode in Mode for ending in FINAL_EVENTS),
        *("job_requeued", "worker_failed", "worker_lost", "worker_stopped"),
        *("worker_preempted", "lent", ("why", "preempting"), ("why", "queue_maximum")),
        *("time limit", "generation", "checkpoint", "commit", "stale worker", "late success"),
        *("requeued at its limit", "held", "waiting", "waited in vain", "job_dependencies_met"),
        *("spread", "array at its limit", ("array", "succeeded"), ("array", "cancelled")),
    }


def test_a_seed_replays_exactly():
    assert simulate(1).checker.events == simulate(1).checker.events
