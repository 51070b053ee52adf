"""The scheduler's caches and early exits must give the same results as computing afresh."""

import dataclasses
from collections import Counter

import pytest
from msgspec.structs import replace
from support.scheduling import Bench, policy, queue
from support.simulation import Simulation

from shoal.resources import NOTHING, Resources
from shoal.scheduler.allocate import backfill_planning
from shoal.scheduler.preemption.candidates import CandidateCache
from shoal.scheduler.preemption.elastic_fair_share import ElasticFairShare
from shoal.scheduler.preemption.inter_queue import InterQueuePreemption
from shoal.scheduler.preemption.intra_queue import IntraQueuePreemption
from shoal.scheduler.preemption.round import PreemptionRound

SEEDS = range(12)


def simulate(seed, after_step=lambda state: None):
    sim = Simulation(seed)
    sim.jobs_end = seed % 3 > 0
    try:
        for _ in range(1200):
            sim.step()
            after_step(sim.cluster.scheduler._state)
    finally:
        sim.close()
    return sim.checker.events


@pytest.fixture
def efforts(monkeypatch):
    """The effort counted by each preemption round, as a list that grows.

    Effort decides where a long round is cut short, so no shortcut may alter it.
    """
    counted, run = [], PreemptionRound.run

    def run_and_count(self, done):
        is_finished = run(self, done)
        counted.append(self._selection.effort)
        return is_finished

    monkeypatch.setattr(PreemptionRound, "run", run_and_count)
    return counted


def take_no_early_exit(monkeypatch):
    monkeypatch.setattr(InterQueuePreemption, "may_have_options", lambda self, leaf: True)
    monkeypatch.setattr(IntraQueuePreemption, "may_have_options", lambda self: True)
    monkeypatch.setattr(ElasticFairShare, "may_give_to", lambda self, job: True)
    monkeypatch.setattr(
        IntraQueuePreemption,
        "_current_fair_share",
        lambda self: ElasticFairShare(self._leaf, self._cache.by_job(self._partition, self._leaf)),
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_early_exits_change_no_event(seed, monkeypatch, efforts):
    quick = simulate(seed), efforts.copy()
    efforts.clear()
    take_no_early_exit(monkeypatch)
    assert (simulate(seed), efforts) == quick


def test_early_exits_change_nothing_among_elastic_jobs(monkeypatch, efforts):
    def share_out():
        bench = Bench(policy(queue("a")), 12, 12)
        for number in range(8):
            bench.submit(f"e{number}", n=(1, 24), cpus=1 + number % 2)
            if number == 5:
                bench.end("e1")
            yield [bench.round() for _ in range(3)]

    quick = list(share_out()), efforts.copy()
    assert any(map(any, quick[0]))
    efforts.clear()
    take_no_early_exit(monkeypatch)
    assert (list(share_out()), efforts) == quick


def test_a_leaf_at_its_guarantee_is_not_skipped_while_its_parent_is_owed():
    bench = Bench(policy(queue("a", 50, queue("a.x", 50), queue("a.y", 50)), queue("b", 50)), 8)
    bench.submit("first", "a.x", 2)
    bench.submit("borrower", "b", [6])
    bench.submit("second", "a.x", 2)
    assert bench.round() == {"borrower": 2}


def test_a_reservation_follows_a_node_that_has_grown():
    bench = Bench(policy(queue("a")), 4)
    bench.submit("short", cpus=1, time_limit=100)
    bench.submit("long", cpus=2, time_limit=1000)
    bench.submit("big", cpus=4)
    assert "filler" not in bench.submit("filler", cpus=1, time_limit=2000)
    bench.scheduler.set_node(replace(bench.nodes[0], resources=Resources.of(6)), usable=True)
    # The big job can start on the larger node when the short one ends, before the long one.
    assert "middling" not in bench.submit("middling", cpus=1, time_limit=500)


def test_no_cache_goes_stale(monkeypatch):
    seen, by_job = Counter(), CandidateCache.by_job

    def described(found):
        return {job: repr(entry) for job, entry in found.items()}

    def checked_by_job(self, partition, leaf):
        if leaf not in self._by_leaf:
            fresh = by_job(
                CandidateCache(self._state, self._leaving, self._now, {}), partition, leaf
            )
            assert described(by_job(self, partition, leaf)) == described(fresh)
            seen["candidates"] += len(fresh)
        return by_job(self, partition, leaf)

    def check(state):
        for node in state.nodes.values():
            assert node.free_over_time in (
                None,
                backfill_planning._compute_free_over_time(dataclasses.replace(node)),
            )
            seen["ends"] += (
                len(node.free_over_time or backfill_planning._compute_free_over_time(node)) > 1
            )
        for leaf in (
            leaf
            for partition in state.partitions.values()
            for leaf in partition.queue_states.values()
        ):
            pending, wanted = list(leaf.pending_jobs), NOTHING
            assert pending == sorted(
                leaf.pending_jobs._places, key=lambda job: leaf.pending_jobs._places[job][0]
            )
            for job in pending:
                wanted = wanted.plus(job.request.resources, job.at_most)
            assert leaf.wanted == wanted
            seen["pending"] += len(pending) > 2
            if pending and leaf.queue.ordering == "fifo":
                assert leaf.pending_jobs.top_priority == max(
                    job.request.priority for job in pending
                )

    monkeypatch.setattr(CandidateCache, "by_job", checked_by_job)
    for seed in SEEDS:
        simulate(seed, check)
    assert min(seen[kind] for kind in ("candidates", "ends", "pending")) > 50
