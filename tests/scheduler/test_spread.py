"""Gangs that are spread over an exact number of nodes."""

import itertools
import random
from collections import Counter

import pytest
from support.scheduling import Bench, policy, queue

from shoal.errors import JobRejected
from shoal.resources import Resources
from shoal.scheduler import Scheduler


def counts_of(bench, job):
    """Return the lengths of the job's runs of consecutive workers on one node."""
    return [len(list(run)) for _, run in itertools.groupby(bench.where(job))]


def can_hold(free, workers, nodes):
    """Return whether any choice of nodes holds the gang, by trying all."""
    parts = [len(range(index, workers, nodes)) for index in range(nodes)]
    return any(
        all(part <= room for part, room in zip(parts, chosen, strict=True))
        for chosen in itertools.permutations(free, nodes)
    )


def filled(rules, *nodes, queue="a", **spec):
    """Return a bench whose node i of (CPUs, busy) runs the jobs i.0, i.1 and so on, of 1 CPU."""
    bench = Bench(rules, *[cpus for cpus, _ in nodes])
    for index, (_, busy) in enumerate(nodes):
        for node in bench.nodes:
            bench.scheduler.set_node(node, usable=node is bench.nodes[index])
        for number in range(busy):
            bench.submit(f"{index}.{number}", queue, **spec)
    for node in bench.nodes:
        bench.scheduler.set_node(node, usable=True)
    return bench


@pytest.mark.parametrize(
    ("workers", "nodes", "counts"),
    [(6, 2, [3, 3]), (2, 2, [1, 1]), (4, 1, [4]), (7, 3, [3, 2, 2]), (8, 3, [3, 3, 2])],
)
def test_the_first_nodes_take_the_workers_that_do_not_divide(workers, nodes, counts):
    bench = Bench(policy(), 2, 4, 4, 8)
    bench.submit("gang", n=workers, nodes=nodes)
    assert counts_of(bench, "gang") == counts
    assert len(set(bench.where("gang"))) == nodes


def test_a_gang_is_admitted_and_starts_exactly_when_some_nodes_hold_it():
    outcomes = Counter()
    for seed in range(300):
        rng = random.Random(seed)
        sizes = [rng.randint(1, 4) for _ in range(rng.randint(1, 4))]
        busy = [rng.randint(0, size // 2) for size in sizes]
        nodes = rng.randint(1, 3)
        workers = nodes + rng.randint(0, 4)
        bench = filled(policy(), *zip(sizes, busy, strict=True))
        try:
            outcome = "gang" in bench.submit("gang", n=workers, nodes=nodes)
        except JobRejected:
            outcome = None
        free = [size - taken for size, taken in zip(sizes, busy, strict=True)]
        expected = can_hold(free, workers, nodes) if can_hold(sizes, workers, nodes) else None
        assert outcome is expected, seed
        outcomes[outcome] += 1
    assert min(outcomes[outcome] for outcome in (True, False, None)) > 20


@pytest.mark.parametrize(
    ("workers", "nodes", "message"),
    [
        (3, 3, r"\(1 on each of 3 nodes\), but the cluster has room for 1 on only 2 nodes"),
        (6, 2, r"\(3 on each of 2 nodes\), but the cluster has room for 3 on only 1 node\."),
        (7, 1, r"\(7 on 1 node\), but the cluster has room for 7 on no node\. Change --nodes"),
    ],
)
def test_a_spread_that_no_nodes_could_give_is_refused_with_the_numbers(workers, nodes, message):
    bench = Bench(policy(), 2, 6)
    bench.add("packed", n=workers)
    with pytest.raises(JobRejected, match=message):
        bench.add("gang", n=workers, nodes=nodes)


def test_a_waiting_gang_does_not_hide_a_packed_one_of_the_same_size():
    bench = filled(policy(), (2, 2), (8, 0))
    bench.add("gang", n=4, nodes=2)
    assert "packed" in bench.submit("packed", n=4)


def test_why_names_the_shape_and_when_time_limits_give_it():
    bench = filled(policy(), (4, 3), (8, 0), time_limit=60)
    bench.submit("gang", n=4, nodes=2)
    why = bench.why("gang")
    assert why.reason == "resources"
    assert "(2 on each of 2 nodes), but the nodes have room for 2 on only 1 node now" in why.message
    assert why.estimated_start == pytest.approx(bench.now + 60, abs=1)
    bench.scheduler.set_node(bench.nodes[0], usable=False)
    assert bench.why("gang").reason == "nodes_unavailable"
    assert bench.scheduler.reservations("gang") == []


@pytest.mark.parametrize("full_nodes", [0, 40])
def test_only_jobs_that_end_in_time_backfill_a_gangs_nodes(full_nodes):
    bench = filled(policy(), (3, 2), (3, 0), *[(1, 1)] * full_nodes, time_limit=60)
    bench.submit("gang", n=5, nodes=2)
    assert {r.node: r.workers for r in bench.scheduler.reservations("gang")} == {"n1": 3, "n0": 2}
    assert "long" not in bench.submit("long", time_limit=61)
    assert "short" in bench.submit("short", time_limit=59)
    bench.end("short")
    bench.end("0.0")
    assert bench.where("gang") == ["n1"] * 3 + ["n0"] * 2


def test_a_large_partition_reserves_busy_nodes_too():
    bench = filled(policy(), *[(2, 2)] * 40)
    bench.submit("gang", n=20, nodes=10)
    assert [r.workers for r in bench.scheduler.reservations("gang")] == [2] * 10


@pytest.mark.parametrize(("workers", "nodes"), [(2, 2), (4, 2), (5, 3), (3, 1), (6, 3)])
def test_preemption_stops_just_the_workers_that_the_shape_needs(workers, nodes):
    bench = filled(policy(queue("a", 50), queue("b", 50)), *[(4, 4)] * 3, queue="b")
    bench.submit("gang", n=workers, nodes=nodes)
    victims = bench.preempt()
    freed = Counter(victim.allocation.node for victim in victims)
    assert {r.node: r.workers for r in bench.scheduler.reservations("gang")} == freed
    assert bench.why("gang").reason == "preempting"
    bench.leave(victims)
    assert Counter(bench.where("gang")) == freed
    assert (len(victims), len(freed)) == (workers, nodes)


def test_preemption_frees_a_second_node_although_the_first_has_room_for_all():
    bench = filled(policy(), (2, 2), (8, 0))
    bench.submit("gang", n=4, nodes=2, priority=1)
    assert bench.round() == {"0.0": 1, "0.1": 1}
    assert counts_of(bench, "gang") == [2, 2]


def test_nothing_is_preempted_if_that_cannot_give_the_shape():
    bench = filled(policy(), (2, 2), (8, 0), priority=2)
    bench.submit("low", n=8)
    bench.submit("gang", n=4, nodes=2, priority=1)
    assert bench.preempt() == []


def test_an_autoscaler_cannot_pack_a_gangs_parts_onto_too_few_nodes():
    bench = Bench(policy())
    bench.scheduler = Scheduler(policy(), may_grow=True)
    first, second = Bench(policy(), 8, 8).nodes
    bench.scheduler.set_node(first, usable=True)
    bench.submit("running")
    assert not bench.scheduler.demand()
    bench.submit("gang", n=6, nodes=3)
    assert bench.scheduler.demand() == {
        (Resources.of(n), ""): k for n, k in [(1, 1), (7, 1), (2, 2)]
    }
    bench.scheduler.set_node(second, usable=True)
    assert bench.scheduler.demand() == {(Resources.of(n), ""): 1 for n in (1, 7, 8, 2)}
