"""The scheduling cycle: queue and job order, placement, labels, backfill and pending reasons."""

import pytest
from msgspec.structs import replace
from support.scheduling import Bench, policy, queue

from shoal.records.scheduling import Reservation
from shoal.resources import Resources
from shoal.scheduler.forecast import EXIT_TIME
from shoal.scheduler.policy import Share


@pytest.mark.parametrize(
    ("queues", "expected"),
    [
        pytest.param([queue("a", 25), queue("b", 75)], (3, 9), id="by guarantee"),
        pytest.param([queue("a", 50, most=25), queue("b", 50)], (3, 9), id="up to a maximum"),
        pytest.param([queue("a", 0), queue("b", 100, most=75)], (3, 9), id="no guarantee is last"),
        pytest.param(
            [queue("p", 75, queue("p.a"), most=50), queue("b", 25)], (6, 6), id="a parent's maximum"
        ),
        pytest.param(
            [queue("a", 25, user_limit_factor=1), queue("b", 75, most=50)], (3, 6), id="user factor"
        ),
    ],
)
def test_two_queues_that_both_want_the_whole_cluster(queues, expected):
    bench = Bench(policy(*queues), 12)
    bench.add("a", "a", [12])
    assert tuple(bench.submit("b", "b", [12]).values()) == expected


def test_shares_are_of_the_dominant_resource():
    bench = Bench(policy(queue("a", 50), queue("b", 50)), (12, 4, ""))
    bench.add("gpus", "a", [12], cpus=3, gpus=1)
    assert bench.submit("cpus", "b", [12]) == {"gpus": 2, "cpus": 6}
    assert [allocation.gpus for allocation in bench.held["gpus"]] == [(0,), (1,)]


@pytest.mark.parametrize(
    ("settings", "second", "expected"),
    [
        pytest.param({}, {}, {"old": 6}, id="fifo"),
        pytest.param({}, {"priority": 1}, {"new": 6}, id="priority"),
        pytest.param({"ordering": "fair"}, {"priority": 1}, {"old": 3, "new": 3}, id="fair"),
        pytest.param({"min_user_percent": 25}, {"user": "bo"}, {"old": 3, "new": 3}, id="users"),
        pytest.param(
            {"min_user_percent": 10, "user_weights": {"bo": 2}},
            {"user": "bo"},
            {"old": 2, "new": 4},
            id="user weights",
        ),
    ],
)
def test_order_within_a_leaf(settings, second, expected):
    bench = Bench(policy(queue("a", **settings)), 6)
    bench.add("old", n=[6])
    assert bench.submit("new", n=[6], **second) == expected


def test_past_use_orders_users():
    bench = Bench(policy(), 1)
    bench.add("heavy")
    bench.add("light", user="bo")
    bench.scheduler.set_past_use("a", {"ana": 2.0, "bo": 1.0})
    assert bench.schedule() == {"light": 1}


@pytest.mark.parametrize(
    ("nodes", "workers", "expected"),
    [((8, 2, 4), 3, "222"), ((1, 4, 2, 3), 6, "111122"), ((2, 2), 4, "0011")],
)
def test_a_gang_takes_few_nodes_and_the_tightest(nodes, workers, expected):
    bench = Bench(policy(), *nodes)
    bench.submit("j", n=workers)
    assert bench.where("j") == [f"n{digit}" for digit in expected]


def test_elastic_jobs_share_what_pending_jobs_leave():
    bench = Bench(policy(), 8)
    bench.add("one", n=(1, 8))
    bench.add("two", n=(1, 8))
    assert bench.submit("gang", n=2) == {"one": 3, "two": 3, "gang": 2}


@pytest.mark.parametrize(("lent", "workers"), [((), 1), (("x",), 3)])
def test_only_a_non_exclusive_label_is_lent(lent, workers):
    bench = Bench(policy(lent=lent), 1, (3, 0, "x"))
    bench.add("plain", n=[4])
    assert bench.submit("labelled", node_label="x") == {"plain": workers, "labelled": 1}
    assert bench.where("labelled") == ["n1"]


def test_a_label_has_its_own_shares():
    a, b = (queue(p, 50, shares={"x": Share(percent=n)}) for p, n in (("a", 25), ("b", 75)))
    bench = Bench(policy(a, b), (8, 0, "x"))
    bench.add("a", "a", [8], node_label="x")
    assert bench.submit("b", "b", [8], node_label="x") == {"a": 2, "b": 6}


def test_a_relabelled_node_keeps_its_workers():
    bench = Bench(policy(), 2)
    bench.submit("old")
    bench.scheduler.set_node(replace(bench.nodes[0], label="x"), usable=True)
    assert bench.submit("new", n=[2], node_label="x") == {"old": 1, "new": 1}
    assert bench.scheduler.queues("x")[0].held == bench.scheduler.held_on("n0") == Resources.of(2)


@pytest.mark.parametrize(("nodes", "most"), [((4,), 100), ((2, 2), 100), ((8,), 50)])
def test_a_stream_of_small_jobs_does_not_starve_gangs(nodes, most):
    bench, started = Bench(policy(queue("a", most=most)), *nodes), {}
    for tick in range(150):  # of 0.4 s; every job takes five
        for job in [job for job, at in started.items() if at == tick - 5]:
            bench.end(job)
        for gang in ("first", "second") if tick == 12 else ():
            bench.add(gang, n=3)
        for job, count in bench.submit(f"small{tick}").items():
            assert count == bench.requests[job].max_workers
            started.setdefault(job, tick)
    assert started["first"] <= started["small11"] + 5
    assert started["second"] <= started["first"] + 5


@pytest.mark.parametrize(("limit", "starts"), [(None, False), (61, False), (60, True)])
def test_backfill_must_end_before_the_reservation_is_due(limit, starts):
    bench = Bench(policy(), 4)
    bench.submit("running", n=2, time_limit=60)
    bench.submit("gang", n=4)
    assert bench.scheduler.reservations("gang") == [Reservation(node="n0", workers=4)]
    assert ("small" in bench.submit("small", time_limit=limit)) == starts
    assert bench.why("gang").estimated_start == bench.now + 60 + EXIT_TIME


def test_a_reservation_to_borrow_does_not_block_a_job_within_its_guarantee():
    bench = Bench(policy(queue("a", 50), queue("b", 50)), 4)
    bench.submit("long", "b")
    bench.submit("gang", "a", 4)
    assert bench.submit("owned", "b", [3]) == {"long": 1, "owned": 1}


def test_a_job_that_waits_for_a_node_blocks_no_other_job():
    bench = Bench(policy(), 2, 2)
    bench.scheduler.set_node(bench.nodes[1], usable=False)
    bench.add("gang", n=4)
    assert bench.submit("small") == {"small": 1}
    assert bench.why("gang").reason == "nodes_unavailable"
    assert bench.scheduler.waiting() == [(bench.requests["gang"], 4)]


@pytest.mark.parametrize(
    ("settings", "workers", "reason", "words"),
    [
        ({}, 3, "resources", "3 workers of 1 CPU, but the nodes have room for 2 now"),
        ({"most": 50}, 1, "queue_maximum", "holds 2 CPUs of at most 2 CPUs"),
        ({"user_limit_factor": 0.5}, 1, "user_limit", "'ana' holds 50%"),
        ({"max_running_jobs": 1}, 1, "max_running_jobs", "may run 1 job at once"),
    ],
)
def test_the_pending_reason_names_the_limit(settings, workers, reason, words):
    bench = Bench(policy(queue("a", **settings)), 4)
    bench.submit("running", n=2)
    assert bench.submit("j", n=workers) == {"running": 2}
    why = bench.why("j")
    assert (why.reason, why.estimated_start) == (reason, None)
    assert words in why.message
    assert bench.end("running") == {"j": workers}


def test_the_estimate_counts_the_jobs_ahead():
    bench = Bench(policy(), 4)
    bench.submit("running", n=3, time_limit=60)
    bench.submit("gang", n=4, time_limit=30)
    bench.submit("small")
    why = bench.why("small")
    assert (why.reason, why.jobs_ahead, why.estimated_start) == ("reserved", ["gang"], 191)


def test_a_new_size_of_worker_fits_in_resources_that_earlier_cycles_examined():
    bench = Bench(policy(), 4, 4, 4, (4, 1, ""))
    bench.submit("running", n=[4], cpus=3)
    for index, cpus in enumerate([4, 3.5, 3, 2]):
        bench.submit(f"large{index}", cpus=cpus)
    bench.submit("small", cpus=0.5)
    assert bench.submit("other", n=2, cpus=0.25).keys() == {"running", "small", "other"}
