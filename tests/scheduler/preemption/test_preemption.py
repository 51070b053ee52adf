"""Preemption between and within queues: the choice of victims, the settings, and nominations."""

import math

import pytest
from support.scheduling import Bench, policy, queue

from shoal.scheduler import Scheduler

HALVES = queue("a", 50), queue("b", 50)


@pytest.mark.parametrize(
    ("borrowers", "needed", "lost"),  # on 8 CPUs, of which the owner is guaranteed 6
    [
        pytest.param({"old": 4, "new": 4}, 4, {"new": 4}, id="the newest goes first"),
        pytest.param({"old": 7, "new": 1}, 4, {"old": 7}, id="one that need not go is spared"),
        pytest.param({"i": [8]}, 7, {}, id="a borrower keeps its own guarantee"),
        pytest.param({"e": (2, 6), "g": 2}, 2, {"e": 2}, id="shrinking is cheapest"),
        pytest.param({"e": (4, 4), "g": 4}, 2, {"e": 4}, id="then suspending"),
        pytest.param({"i": [4], "g": 4}, 1, {"i": 1}, id="one worker before a whole job"),
        pytest.param({"e": (6, 8)}, 3, {"e": 8}, id="below its minimum a job goes whole"),
        pytest.param({"e": (1, 2), "g": 6}, 5, {"g": 6}, id="no shrinking that does not help"),
        pytest.param({"i": [6]}, 5, {"i": 3}, id="free resources count"),
    ],
)
def test_choice_of_victims(borrowers, needed, lost):
    bench = Bench(policy(queue("a", 25), queue("b", 75)), 8)
    for job, workers in borrowers.items():
        bench.submit(job, "a", workers)
    bench.submit("owner", "b", needed)
    assert bench.round() == lost
    assert len(bench.held["owner"]) == (needed if lost else 0)
    assert not bench.round()


@pytest.mark.parametrize(
    ("settings", "borrower", "lost"),
    [
        pytest.param({}, {}, 10, id="all in one round by default"),
        pytest.param({"enabled": False}, {}, 0, id="disabled"),
        pytest.param({}, {"protected": True}, 0, id="protected"),
        pytest.param({"total_per_round": 0.1}, {}, 2, id="total per round"),
        pytest.param({"natural_termination_factor": 0.5}, {}, 5, id="termination factor"),
        pytest.param({"dead_zone": 1.0}, {}, 0, id="dead zone"),
        pytest.param({"min_run_time": 5}, {}, 0, id="minimum run time"),
        pytest.param({"select_for_reservations": True}, {}, 10, id="node by node"),
    ],
)
def test_settings(settings, borrower, lost):
    bench = Bench(policy(queue("a", 50, **borrower), queue("b", 50), **settings), 20)
    bench.submit("borrower", "a", [20])
    bench.submit("owner", "b", [20])
    assert bench.round()["borrower"] == len(bench.held["owner"]) == lost


def crowded(*nodes, **settings):
    """Return a full cluster in which queue a borrows all, and a job of queue b is pending."""
    bench = Bench(policy(*HALVES, **settings), *nodes)
    bench.submit("borrower", "a", [sum(nodes)])
    bench.submit("owner", "b", 2)
    return bench


def test_observing_stops_nothing_and_keeps_nothing():
    bench = crowded(4, observe_only=True)
    assert not bench.round()
    assert [victim.for_job for victim in bench.scheduler.observed] == ["owner"] * 2
    assert bench.why("owner").reason == "resources"


def test_rounds_run_only_when_something_could_come_of_them():
    bench = crowded(4, min_run_time=30)
    assert bench.scheduler.next_round_at() <= bench.now
    assert not bench.round()
    bench.now = bench.scheduler.next_round_at()
    assert bench.now == 130
    assert bench.round() == {"borrower": 2}
    assert not bench.round()
    assert bench.scheduler.next_round_at() == math.inf


def test_freed_resources_are_kept_for_its_job_and_nobody_is_chosen_twice():
    bench = crowded(4)
    first, second = bench.preempt()
    assert bench.why("owner").reason == "preempting"
    bench.leave([first])
    assert bench.submit("eager", "b", priority=9) == {"borrower": 3}
    assert not bench.preempt()
    assert bench.leave([second]) == {"borrower": 2, "owner": 2}


def test_a_restarted_scheduler_keeps_freed_resources_for_their_job():
    bench = crowded(4)
    first, second = bench.preempt()
    bench.scheduler = scheduler = Scheduler(bench.scheduler.policy)
    scheduler.set_node(bench.nodes[0], usable=True)
    for request in bench.requests.values():
        scheduler.add_job(request)
    for allocation in bench.held["borrower"]:
        scheduler.restore(allocation)
    for victim in (first, second):
        scheduler.set_leaving(victim.allocation, "owner", bench.now + 15)
    scheduler.ask("owner", 2, 2)
    bench.leave([first])
    assert bench.submit("eager", "b", priority=9) == {"borrower": 3}
    assert not bench.preempt()
    assert bench.leave([second]) == {"borrower": 2, "owner": 2}


def test_a_worker_that_will_not_die_is_given_up_on():
    bench = crowded(8)
    stuck = bench.preempt()
    bench.now += 60
    assert {v.allocation for v in bench.preempt()}.isdisjoint(v.allocation for v in stuck)
    assert bench.why("owner").reason == "preempting"


def test_scattered_free_resources_do_not_keep_an_owner_waiting():
    bench = Bench(policy(queue("a", 25), queue("b", 75)), 4, 4)
    bench.submit("left", "a", cpus=3)
    bench.submit("right", "a", cpus=3)
    bench.submit("owner", "b", cpus=2)
    assert bench.round() == {"right": 1}
    assert bench.held["owner"]


def test_borrowers_give_in_proportion():
    bench = Bench(policy(queue("a", 25), queue("b", 25), queue("c", 50)), 16)
    bench.add("a", "a", [8])
    bench.submit("b", "b", [8])
    bench.submit("owner", "c", 4)
    assert bench.round() == {"a": 2, "b": 2}


@pytest.mark.parametrize(("balance", "lost"), [(False, {}), (True, {"first": 2})])
def test_only_the_balance_selector_evens_out_satisfied_queues(balance, lost):
    bench = Bench(policy(queue("a", 25), queue("b", 25), queue("c", 50), balance=balance), 8)
    bench.submit("first", "a", [6])
    bench.submit("second", "b", [6])
    assert bench.round() == lost


def test_a_fair_leaf_gives_up_its_largest_job_first():
    bench = Bench(policy(queue("a", 50, ordering="fair"), queue("b", 50)), 8)
    bench.submit("large", "a", [6])
    bench.submit("small", "a", [2])
    bench.submit("owner", "b")
    assert bench.round() == {"large": 1}


@pytest.mark.parametrize(
    ("settings", "first", "second", "lost"),
    [
        pytest.param({}, 8, {"priority": 1}, 8, id="a higher priority"),
        pytest.param({}, 8, {}, 0, id="not an equal one"),
        pytest.param({"protected_within": True}, 8, {"priority": 1}, 0, id="nor if protected"),
        pytest.param({}, (1, 8), {"n": 3}, 3, id="spare workers go to a pending job"),
        pytest.param({}, (1, 8), {"n": 5}, 0, id="but not below a fair share"),
        pytest.param({}, (1, 8), {"n": (1, 8)}, 4, id="elastic jobs end level"),
    ],
)
def test_within_a_queue(settings, first, second, lost):
    bench = Bench(policy(queue("a", **settings)), 8)
    bench.submit("first", n=first)
    bench.submit("second", **second)
    assert (bench.round() + bench.round())["first"] == lost
    assert bool(bench.held["second"]) == bool(lost)
    assert not bench.round()


def test_a_labels_borrowers_are_preempted():
    bench = Bench(policy(lent=["x"]), 1, (2, 0, "x"))
    bench.submit("plain", n=[3])
    bench.submit("labelled", n=2, node_label="x")
    assert bench.round() == {"plain": 2}
    assert bench.where("plain") == ["n0"]


def test_each_request_settles_in_one_round():
    bench = Bench(policy(*HALVES, queue("c", 0)), 6)
    for index in range(5):
        bench.submit(f"a{index}")
    bench.submit("c", "c")
    bench.submit("urgent", priority=9)
    assert bench.round() == {"a4": 1}
    assert not any(bench.round() for _ in range(60))
    bench.submit("gang", "b", 3)
    assert bench.round() == {"c": 1, "a3": 1, "a2": 1}
    assert not any(bench.round() for _ in range(60))
    assert bench.schedule() == {"a0": 1, "a1": 1, "urgent": 1, "gang": 3}


def test_a_requeued_victim_does_not_undo_the_nomination_through_the_user_limit():
    bench = Bench(policy(queue("a", min_user_percent=25)), 4)
    bench.submit("low", user="bo")
    bench.submit("high", n=[4], priority=1)
    assert bench.round() == {"low": 1}
    assert bench.schedule() == {"high": 4}
