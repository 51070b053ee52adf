"""Rebalancing partitions away from slow workers, and replacing hung or frozen ones."""

import random
from collections import Counter

import pytest
from support import trainer, training
from support.cli import shoal_run

from shoal.training.elastic.rebalance import Balancer

EVEN = [0] * 4 + [1] * 4 + [2] * 4


def reviews(balancer, owners, paces_of, count):
    """Run `count` reviews of a balancer, and return the partition owners after each."""
    seen = []
    for number in range(count):
        paces = paces_of(owners, number)
        owners = balancer.review(owners, paces) or owners
        seen.append(owners)
    return seen


def test_a_slow_rank_gives_partitions_away_at_the_third_review_and_gets_them_back():
    seen = reviews(Balancer(3, 8), EVEN, lambda _, n: [0.01, 0.04 if n < 5 else 0.01, 0.01], 9)
    assert seen[:2] == [EVEN] * 2
    assert seen[2:7] == [[0, 0, 0, 0, 1, 0, 0, 2, 2, 2, 2, 2]] * 5
    assert Counter(seen[-1]) == Counter(EVEN)


@pytest.mark.parametrize(
    "paces_of",
    [
        pytest.param(lambda _, n: [0.01, 0.012, 0.01], id="a little slower"),
        pytest.param(lambda _, n: [0.01, 0.1 if n % 3 else 0.01, 0.01], id="not steadily"),
        pytest.param(lambda _, n: [0.1 if n % 3 == r else 0.01 for r in range(3)], id="in turns"),
        pytest.param(lambda _, n: [1e-5, 1e-4, 1e-5], id="by too little time to matter"),
    ],
)
def test_nothing_moves(paces_of):
    assert reviews(Balancer(3, 8), EVEN, paces_of, 30) == [EVEN] * 30


def test_a_heavy_partition_is_not_passed_around_for_ever():
    def paces_of(owners, _):
        costs = [[9 if p == 7 else 0.1 for p in range(12) if owners[p] == r] for r in range(3)]
        return [sum(own) / len(own) if own else None for own in costs]

    seen = reviews(Balancer(3, 8), EVEN, paces_of, 1000)
    assert 0 < sum(a != b for a, b in zip([EVEN, *seen], seen, strict=False)) <= 6


@pytest.mark.parametrize("seed", range(50))
def test_a_move_shortens_the_iteration_and_overfills_nobody(seed):
    rng = random.Random(seed)
    ranks, each = rng.randint(2, 9), rng.randint(1, 20)
    owners = [rank for rank in range(ranks) for _ in range(each)]
    paces = [10.0, *(rng.uniform(0.5, 1) for _ in range(ranks - 1))]
    counts = Counter(reviews(Balancer(ranks, 2 * each), owners, lambda *_: paces, 3)[-1])
    assert max(counts[rank] * paces[rank] for rank in counts) <= 0.75 * each * 10
    assert (counts.total(), max(counts.values()) <= 2 * each) == (len(owners), True)


@pytest.mark.parametrize(("slow", "rebalance"), [(0, True), (1, True), (1, False)])
def test_partitions_leave_a_slow_worker_and_the_result_is_unchanged(tmp_path, slow, rebalance):
    options = {"iterations": 16, "rebalance": rebalance}
    settings = {"map_seconds": 0.002, "slowness": {slow: 40}, "options": options}
    run = shoal_run("-n", "2:2", "--", *training.command(settings), cwd=tmp_path)
    assert run.code == 0, run
    assert training.digests(tmp_path) == training.undisturbed(settings)
    maps = trainer.read_journal(tmp_path, "map")
    shares = Counter(entry["iteration"] for entry in maps if entry["worker"] == slow)
    assert (len(maps), shares[0], shares[15]) == (16 * 8, 4, 0 if rebalance else 4)
    assert (f"worker {slow} slows training down" in run.stderr) == rebalance


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"at": "map", "worker": 1, "do": "pause"}, "worker 1 hung in map for partition 3 in iter"),
        ({"at": "update", "do": "pause"}, "worker 0 hung in update in iteration 2"),
        ({"at": "broadcast", "worker": 2, "do": "freeze"}, "worker 2 gave no sign of life"),
    ],
    ids=["in map", "in update", "frozen"],
)
def test_a_hung_worker_is_named_and_replaced(tmp_path, fault, words):
    settings = {"faults": [fault | {"iteration": 2}], "options": {"round_timeout": 1.5}}
    run = shoal_run("-n", "3:3", "--", *training.command(settings), cwd=tmp_path)
    assert (run.code, training.fired(tmp_path)) == (0, [0]), run
    assert words in run.stderr
    assert ("in wait_for" in run.stderr) == (fault["do"] == "pause")
    assert (run.count("worker_failed"), run.count("worker_started")) == (1, 4)
    assert training.digests(tmp_path) == training.undisturbed(settings)


def test_an_iteration_that_always_hangs_fails_the_job(tmp_path):
    settings = {"map_seconds": 600, "options": {"round_timeout": 0.2}}
    run = shoal_run(
        "-n", "1:1", "--max-restarts", 1, "--", *training.command(settings), cwd=tmp_path
    )
    assert run.code != 0
    assert "round_timeout=0.2s. It has failed 2 times" in run.stderr, run
