"""Jobs that take whole nodes, require some nodes, or exclude some."""

import itertools
import random

import pytest
from support.scheduling import Bench, policy, queue

from shoal.errors import JobRejected
from shoal.resources import Resources


def test_whole_nodes_give_every_cpu_and_gpu_of_each_and_are_charged_so():
    bench = Bench(policy(), (4, 2, ""), (8, 4, ""))
    assert bench.submit("whole", n=2, nodes=2, whole_nodes=True) == {"whole": 2}
    held = {each.node: (each.size, each.gpus) for each in bench.held["whole"]}
    assert held == {
        "n0": (Resources.of(4, 0, 2), (0, 1)),
        "n1": (Resources.of(8, 0, 4), (0, 1, 2, 3)),
    }
    assert bench.scheduler.queues()[0].held == Resources.of(12, 0, 6)
    assert "small" not in bench.submit("small", cpus=0.1)
    assert bench.end("whole") == {"small": 1}
    assert bench.scheduler.queues()[0].held == Resources.of(0.1)


def test_a_whole_node_is_reserved_whole_and_backfilled_only_in_time():
    bench = Bench(policy(), 4, 8)
    bench.submit("big", cpus=4, time_limit=1000.0)
    bench.submit("old", time_limit=100.0)
    bench.submit("whole", whole_nodes=True)
    assert "each on a whole node" in bench.why("whole").message
    assert "long" not in bench.submit("long", time_limit=500.0)
    assert "short" in bench.submit("short", time_limit=50.0)
    bench.end("short")
    assert "whole" in bench.end("old")
    assert bench.where("whole") == ["n1"]


@pytest.mark.parametrize("shape", [{}, {"nodes": 1}])
def test_a_job_waits_for_its_node_and_keeps_no_other_from_use(shape):
    bench = Bench(policy(), 2, 2)
    bench.submit("first", required_nodes=("n1",))
    bench.submit("second", cpus=2, required_nodes=("n1",), **shape)
    assert [each.node for each in bench.scheduler.reservations("second")] == ["n1"]
    assert "only on n1" in bench.why("second").message
    assert bench.submit("any", cpus=2) == {"first": 1, "any": 1}
    bench.end("first")
    assert bench.where("second") == ["n1"]


def test_a_named_node_brings_its_label():
    bench = Bench(policy(), 2, (2, 0, "big"))
    bench.submit("job", required_nodes=("n1",))
    assert bench.where("job") == ["n1"]


@pytest.mark.parametrize(
    "asked",
    [
        {"required_nodes": ("n1",)},
        {"required_nodes": ("n1",), "nodes": 1},
        {"excluded_nodes": ("n0", "n2")},
        {"required_nodes": ("n1",), "n": 2, "nodes": 2},
        {"whole_nodes": True, "excluded_nodes": ("n0", "n2")},
    ],
    ids=str,
)
def test_preemption_frees_only_what_the_job_may_use(asked):
    bench = Bench(policy(), 1, 1, 1)
    for node in ("n1", "n2"):
        bench.submit(f"on {node}", required_nodes=(node,))
    bench.submit("urgent", priority=1, **asked)
    assert bench.round() == {"on n1": 1}
    assert "n1" in bench.where("urgent")


def test_a_queue_takes_back_its_share_from_a_job_on_whole_nodes():
    bench = Bench(policy(queue("a", 50), queue("b", 50)), 4, 8)
    bench.submit("whole", "b", n=2, nodes=2, whole_nodes=True)
    bench.submit("owed", "a")
    assert bench.round() == {"whole": 2}
    assert bench.where("owed")


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"required_nodes": ("n9",)}, "there is no node 'n9'"),
        ({"required_nodes": ("n0",), "excluded_nodes": ("n0",)}, "both required and excluded"),
        ({"required_nodes": ("n0",), "cpus": 3}, "only on n0, but there is room for 0"),
        ({"excluded_nodes": ("n0", "n1")}, "not on n0, n1, but there is room for 0"),
        ({"whole_nodes": True, "n": 3}, "each on a whole node, but there is room for 2"),
        ({"whole_nodes": True, "n": 3, "nodes": 2}, "one worker on each"),
        ({"required_nodes": ("n0",), "n": 3, "nodes": 2}, "do not divide evenly"),
    ],
    ids=str,
)
def test_a_choice_that_can_never_hold_is_refused(asked, message):
    with pytest.raises(JobRejected, match=message):
        Bench(policy(), 2, 4).add("job", **asked)


def test_a_whole_node_cannot_exceed_its_queues_maximum_allocation():
    rules = policy(queue("a", max_allocation=Resources.of(4)))
    bench = Bench(rules, 4, 8)
    bench.submit("first", whole_nodes=True)
    assert bench.submit("second", whole_nodes=True) == {"first": 1}
    with pytest.raises(JobRejected, match="a whole node is more than queue 'a' allows"):
        Bench(rules, 8).add("job", whole_nodes=True)


@pytest.mark.parametrize("seed", range(30))
def test_random_choices_are_kept_through_preemption_and_every_job_runs(seed):
    rng = random.Random(seed)
    sizes = {f"n{index}": rng.choice([2, 4, 8]) for index in range(rng.choice([4, 40]))}
    bench, asked = Bench(policy(queue("a", 50), queue("b", 50)), *sizes.values()), {}
    for job in map(str, range(25)):
        names, nodes = rng.sample(sorted(sizes), 3), rng.randint(1, 3)
        asked[job] = {
            "n": nodes,
            "nodes": nodes,
            "cpus": rng.randint(1, 2),
            "whole_nodes": rng.random() < 0.3,
            "required_nodes": tuple(names[: rng.randint(0, 2)]),
            "excluded_nodes": tuple(names[2 : rng.randint(2, 3)]),
            "priority": rng.randint(0, 2),
            "time_limit": rng.choice([None, 10.0, 100.0]),
        }
        bench.submit(job, rng.choice("ab"), **asked[job])
    while bench.held:
        bench.round()
        running = {job: set(bench.where(job)) for job, held in bench.held.items() if held}
        assert running, "every job waits on an idle cluster"
        for job, nodes in running.items():
            required = set(asked[job]["required_nodes"])
            assert len(nodes) == asked[job]["nodes"]
            assert required <= nodes or nodes <= required
            assert nodes.isdisjoint(asked[job]["excluded_nodes"])
        for one, other in itertools.permutations(running, 2):
            assert not asked[one]["whole_nodes"] or running[one].isdisjoint(running[other])
        bench.end(rng.choice(sorted(running)))
    assert all(each.held == Resources() for each in bench.scheduler.queues())
    assert all(bench.scheduler.held_on(node) == Resources() for node in sizes)
