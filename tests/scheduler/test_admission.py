"""Admission: the choice of queue, access lists, refusal of impossible jobs, and policy reloads."""

import pytest
from msgspec.structs import replace
from support.scheduling import Bench, policy, queue

from shoal.errors import ConfigError, Forbidden, JobRejected
from shoal.resources import Resources
from shoal.scheduler import Scheduler
from shoal.scheduler.policy import Acl, Queue, QueueMapping, Share

TREE = policy(
    queue("default", 20),
    queue("ml", 40, queue("ml.ana", 50), queue("ml.dev", 50)),
    queue("web", 40, queue("web.dev", 100)),
)


@pytest.mark.parametrize(
    ("asked", "mapping", "override", "chosen"),
    [
        pytest.param(None, None, False, "default", id="no name is the default queue"),
        pytest.param("root.ml.dev", None, False, "ml.dev", id="root may be spelled out"),
        pytest.param("ana", None, False, "ml.ana", id="a leaf's last part is enough"),
        pytest.param(None, ("user", "%user", "ml.%user"), False, "ml.ana", id="by user"),
        pytest.param(None, ("group", "web", "web.dev"), False, "web.dev", id="by group"),
        pytest.param(None, ("user", "ana", "%primary_group.dev"), False, "ml.dev", id="primary"),
        pytest.param(None, ("user", "ana", "%secondary_group.dev"), False, "web.dev", id="second"),
        pytest.param(None, ("user", "ana", "web.%user"), False, "default", id="a missing target"),
        pytest.param("web.dev", ("user", "ana", "ana"), False, "web.dev", id="a name wins"),
        pytest.param("web.dev", ("user", "ana", "ana"), True, "ml.ana", id="unless overridden"),
    ],
)
def test_choice_of_queue(asked, mapping, override, chosen):
    mappings = (
        (QueueMapping(kind=mapping[0], name=mapping[1], queue=mapping[2]),) if mapping else ()
    )
    bench = Bench(replace(TREE, mappings=mappings, mappings_override=override), 4)
    assert bench.add("j", asked, groups=("ml", "other", "web")).queue == chosen


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ("nope", r"no queue 'nope'.*default, ml.ana, ml.dev, web.dev"),
        ("dev", r"several queues.*ml.dev, web.dev"),
        ("ml", r"is a parent.*ml.ana, ml.dev\."),
    ],
)
def test_a_bad_queue_name_lists_the_good_ones(asked, message):
    with pytest.raises(JobRejected, match=message):
        Bench(TREE, 4).add("j", asked)


@pytest.mark.parametrize(
    ("settings", "job", "message"),
    [
        ({}, {"cpus": 3}, r"1 worker of 3 CPUs .* room for 0: the largest node has 2 CPUs"),
        ({"most": 50}, {"n": 2}, r"2 workers of 1 CPU .* 'a' may hold at most 1 CPU"),
        ({}, {"node_label": "y"}, r"no node has the label 'y'. The labels are: x"),
        ({"labels": frozenset(), "shares": {"x": Share()}}, {"node_label": "x"}, r"may not use"),
        ({"stopped": True}, {}, r"'a' is stopped"),
        ({"max_jobs": 0}, {}, r"at most 0 jobs"),
        ({"max_allocation": Resources.of(1)}, {"cpus": 2}, r"2 CPUs, .* at most 1 CPU"),
        ({"max_time_limit": 60}, {"time_limit": 61}, r"1m1s, .* at most 1m"),
        ({"user_limit_factor": 0.5}, {"n": 2}, r"one user .* 1 CPU"),
    ],
)
def test_a_job_that_can_never_run_is_refused_with_the_numbers(settings, job, message):
    bench = Bench(policy(queue("a", 100, **settings), queue("b", 0)), 2, (2, 0, "x"))
    with pytest.raises(JobRejected, match=message):
        bench.add("never", **job)
    assert bench.submit("ordinary", "b") == {"ordinary": 1}


def test_acls():
    only = queue("a", submitters=Acl(groups=frozenset(["ml"])), admins=Acl(users=frozenset(["op"])))
    bench = Bench(policy(only), 4)
    with pytest.raises(Forbidden, match="'ana' may not submit to queue 'a'"):
        bench.add("j")
    bench.add("member", groups=["ml"])
    assert bench.submit("admin", user="op") == {"member": 1, "admin": 1}
    assert bench.scheduler.may_administer("op", (), "a")
    assert not bench.scheduler.may_administer("ana", ["ml"], "a")


def test_a_queue_fills_in_what_a_job_leaves_out():
    only = queue("a", default_label="x", default_job_priority=3, default_time_limit=9.0)
    bench = Bench(policy(only), 1, (1, 0, "x"))
    request = bench.add("j", None)
    assert (request.queue, request.label, request.priority, request.time_limit) == ("a", "x", 3, 9)
    assert bench.add("k", node_label="").label == ""


@pytest.mark.parametrize(
    ("shares", "expected"),
    [
        ([Share(percent=30, max_percent=50), Share(percent=70)], [0.15, 0.4, 0.35, 0.8]),
        ([Share(weight=1), Share(weight=3)], [0.125, 0.8, 0.375, 0.8]),
        ([Share(amount=Resources.of(2), max_amount=Resources.of(3))] * 2, [0.2, 0.3, 0.2, 0.3]),
        ([Share(amount=Resources.of(n)) for n in (2, 8)], [0.1, 0.8, 0.4, 0.8]),
    ],
)
def test_shares_are_of_the_parent(shares, expected):
    children = [Queue(path=f"p.{i}", shares={"": share}) for i, share in enumerate(shares)]
    rules = policy(queue("p", 50, *children, most=80), queue("q", 50))
    scheduler = Bench(rules, 10).scheduler if shares[0].amount else Scheduler(rules)
    found = [part for q in scheduler.queues()[1:3] for part in (q.guaranteed, q.maximum)]
    assert found == pytest.approx(expected)


def test_a_reload_keeps_workers_and_may_not_orphan_a_job():
    rules = policy(queue("a", 50, most=50), queue("b", 50))
    bench = Bench(rules, 4)
    assert bench.submit("j", n=[4]) == {"j": 2}
    for bad in (policy(queue("b")), policy(queue("a", 100, queue("a.child")))):
        with pytest.raises(ConfigError, match="queue 'a' holds job j"):
            bench.scheduler.configure(bad)
    assert bench.scheduler.policy == rules
    bench.scheduler.configure(policy())
    assert bench.schedule() == {"j": 4}


def test_a_borrower_of_labelled_nodes_is_bound_by_its_parents_maximum():
    half = {"x": Share(percent=50, max_percent=50)}
    parent = queue("a", 100, queue("a.b", labels=frozenset()), shares=half)
    bench = Bench(policy(parent, lent=["x"]), 1, (4, 0, "x"))
    with pytest.raises(JobRejected, match="needs 3 workers"):
        bench.add("large", "a.b", 3)
    assert bench.submit("small", "a.b", 2) == {"small": 2}
