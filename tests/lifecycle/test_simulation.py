from collections import Counter

import pytest
from support.safety import FINAL_EVENTS
from support.simulation import Simulation

from shoal.records.jobs import Mode


def simulate(seed):
    sim = Simulation(seed)
    try:
        for _ in range(2000):
            sim.step()
        sim.heal()
        for _ in range(20_000):
            if sim.is_idle:
                break
            sim.step()
        assert sim.is_idle, f"no progress without faults: {sim.cluster.jobs}"
    except AssertionError as error:
        error.add_note(sim.history())
        raise
    finally:
        sim.store.close()
    return sim


@pytest.mark.parametrize("seed", range(60))
def test_jobs_stay_safe_under_faults_and_end_once_they_stop(seed):
    sim = simulate(seed)
    assert len(sim.fired) >= 5, "too few kinds of fault fired for this seed to prove much"
    assert sim.checker.events
    assert all(events[-1].type in FINAL_EVENTS for events in sim.checker.events.values())


def test_the_simulation_reaches_every_fault_and_outcome():
    seen = Counter()
    for seed in range(8):
        sim = simulate(seed)
        seen += sim.fired + sim.checker.seen
    assert seen.keys() >= {
        *(fault.__name__ for fault in Simulation(0).faults),
        *((mode, ending) for mode in Mode for ending in FINAL_EVENTS),
        *("job_requeued", "worker_failed", "worker_lost", "worker_stopped"),
        *("time limit", "generation", "save", "commit", "stale worker"),
    }


def test_a_seed_replays_exactly():
    assert simulate(1).checker.events == simulate(1).checker.events
