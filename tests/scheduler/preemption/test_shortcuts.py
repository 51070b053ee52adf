"""What the scheduler keeps or skips to save time must agree with working it out anew."""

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


def simulate(seed, after_step=lambda books: None):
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
def looks(monkeypatch):
    """Of each round. They decide where a long round is cut short, so no shortcut may alter them."""
    counted, run = [], PreemptionRound.run

    def run_and_count(self, done):
        is_finished = run(self, done)
        counted.append(self._tally.looks)
        return is_finished

    monkeypatch.setattr(PreemptionRound, "run", run_and_count)
    return counted


def take_no_early_exit(monkeypatch):
    monkeypatch.setattr(InterQueuePreemption, "are_any", lambda self, leaf: True)
    monkeypatch.setattr(IntraQueuePreemption, "are_any", lambda self: True)
    monkeypatch.setattr(ElasticFairShare, "may_favour", lambda self, job: True)
    monkeypatch.setattr(
        IntraQueuePreemption,
        "_present_spread",
        lambda self: ElasticFairShare(self._leaf, self._stock.offers(self._partition, self._leaf)),
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_early_exits_change_no_event(seed, monkeypatch, looks):
    quick = simulate(seed), looks.copy()
    looks.clear()
    take_no_early_exit(monkeypatch)
    assert (simulate(seed), looks) == quick


def test_early_exits_change_nothing_among_elastic_jobs(monkeypatch, looks):
    def share_out():
        bench = Bench(policy(queue("a")), 12, 12)
        for number in range(8):
            bench.submit(f"e{number}", n=(1, 24), cpus=1 + number % 2)
            if number == 5:
                bench.end("e1")
            yield [bench.round() for _ in range(3)]

    quick = list(share_out()), looks.copy()
    assert any(map(any, quick[0]))
    looks.clear()
    take_no_early_exit(monkeypatch)
    assert (list(share_out()), looks) == quick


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
    # The big job is now due when the short one ends, and no longer after the long one.
    assert "middling" not in bench.submit("middling", cpus=1, time_limit=500)


def test_nothing_that_is_kept_goes_stale(monkeypatch):
    seen, offers = Counter(), CandidateCache.offers

    def described(found):
        return {job: repr(offer) for job, offer in found.items()}

    def checked_offers(self, pool, leaf):
        if leaf not in self._offers:
            fresh = offers(CandidateCache(self._state, self._going, self._now, {}), pool, leaf)
            assert described(offers(self, pool, leaf)) == described(fresh)
            seen["offers"] += len(fresh)
        return offers(self, pool, leaf)

    def check(books):
        for node in books.nodes.values():
            assert node.outlook in (None, backfill_planning._look_ahead(dataclasses.replace(node)))
            seen["ends"] += len(node.outlook or backfill_planning._look_ahead(node)) > 1
        for leaf in (
            leaf for pool in books.partitions.values() for leaf in pool.queue_states.values()
        ):
            line, wanted = list(leaf.pending_jobs), NOTHING
            assert line == sorted(
                leaf.pending_jobs._places, key=lambda job: leaf.pending_jobs._places[job][0]
            )
            for job in line:
                wanted = wanted.plus(job.request.resources, job.at_most)
            assert leaf.wanted == wanted
            seen["lines"] += len(line) > 2
            if line and leaf.queue.ordering == "fifo":
                assert leaf.pending_jobs.top_priority == max(job.request.priority for job in line)

    monkeypatch.setattr(CandidateCache, "offers", checked_offers)
    for seed in SEEDS:
        simulate(seed, check)
    assert min(seen[kind] for kind in ("offers", "ends", "lines")) > 50
