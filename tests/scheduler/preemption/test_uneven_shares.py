"""Preemption when a guarantee is not a whole number of workers, or belongs to a parent queue."""

import random
from contextlib import suppress

import pytest
from support.scheduling import Bench, policy, queue

from shoal.errors import JobRejected


@pytest.mark.parametrize(("node", "gpus"), [(4, 0), ((64, 4, ""), 1)], ids=["CPUs", "GPUs"])
@pytest.mark.parametrize(
    ("percent", "borrowed", "asked", "given"),
    [
        (70, [4], 3, 3),
        (70, [4], [4], 3),
        (70, (1, 4), (1, 4), 3),
        (70, 4, 3, 3),
        (70, [4], 4, 0),
        (30, [4], [4], 1),
        (30, [4], 2, 2),
        (10, [4], 1, 1),
        (10, 4, 1, 1),
        (10, [4], 2, 0),
        (0, [4], 1, 0),
        (50, [4], 3, 0),
        (50, 4, 3, 3),
        (50, 4, 4, 0),
    ],
)
def test_an_owner_gets_whole_workers_in_one_round(node, gpus, percent, borrowed, asked, given):
    bench = Bench(policy(queue("a", 100 - percent), queue("b", percent)), node)
    bench.submit("borrower", "a", borrowed, gpus=gpus)
    bench.submit("owner", "b", asked, gpus=gpus)
    assert bool(bench.round()) == bool(given)
    assert len(bench.held["owner"]) == given
    assert not bench.round()


@pytest.mark.parametrize(("asked", "given"), [([8], 4), (4, 4), (5, 0)])
def test_a_leaf_reclaims_its_parents_guarantee_from_outsiders(asked, given):
    parent = queue("t", 50, queue("t.x", 50), queue("t.y", 50))
    bench = Bench(policy(parent, queue("a", 50)), 8)
    bench.submit("borrower", "a", [8])
    bench.submit("owner", "t.x", asked)
    assert bench.round()["borrower"] == len(bench.held["owner"]) == given
    assert not bench.round()


@pytest.mark.parametrize(
    ("settings", "borrower", "asked", "words"),
    [
        ({"enabled": False}, {}, 1, "preemption is off"),
        ({"observe_only": True}, {}, 1, "preemption only observes"),
        ({}, {}, 3, "beyond its guarantee of 2 CPUs"),
        ({}, {"protected": True}, 1, "'a' are protected"),
        ({"min_run_time": 90}, {}, 1, "once they have run for 1m30s"),
        ({"total_per_round": 0.1}, {}, 1, "total per round"),
    ],
)
def test_why_says_what_keeps_the_borrowers_in_place(settings, borrower, asked, words):
    bench = Bench(policy(queue("a", 50, **borrower), queue("b", 50), **settings), 4)
    bench.submit("borrower", "a", [4])
    bench.submit("owner", "b", asked)
    assert not bench.round()
    assert words in bench.why("owner").message


def random_queues(rng, prefix=""):
    cuts = sorted(rng.choices(range(0, 101, 10), k=rng.randint(1, 2)))
    for index, (low, high) in enumerate(zip([0, *cuts], [*cuts, 100], strict=True)):
        path = f"{prefix}q{index}"
        children = random_queues(rng, f"{path}.") if not prefix and rng.random() < 0.4 else ()
        yield queue(path, high - low, *children)


def test_jobs_on_a_small_cluster_do_not_take_turns():
    preempted = 0
    for seed in range(400):
        rng = random.Random(seed)
        rules = policy(*random_queues(rng))
        leaves = [queue.path for queue in rules.root.walk() if queue.is_leaf]
        nodes = [(rng.choice([2, 4]), rng.randint(0, 2), "") for _ in range(rng.randint(1, 2))]
        bench = Bench(rules, *nodes)
        for job in "abcdefg":
            most = rng.randint(1, 5)
            workers = rng.choice([1, most, [most], (rng.randint(1, most), most)])
            flags = {"cpus": rng.randint(1, 2), "gpus": rng.choice([0, 0, 1])}
            with suppress(JobRejected):
                bench.submit(job, rng.choice(leaves), workers, priority=rng.randint(0, 1), **flags)
            preempted += bool(bench.round())
        assert not [bench.round() for _ in range(20)][-1], f"seed {seed}"
    assert preempted > 200
