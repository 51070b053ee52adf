"""A job's own grace in admission, preemption, backfill and estimates, and the order of victims."""

import pytest
from support.scheduling import Bench, policy, queue

from shoal.config.loading import load_config
from shoal.errors import JobRejected
from shoal.records.jobs import OnTimeLimit

REQUEUE = OnTimeLimit.REQUEUE


def lending(**settings):
    return policy(queue("a", 0, **settings), queue("owner"))


def test_a_grace_above_the_queues_bound_is_refused_with_the_remedy():
    Bench(lending(), 1).add("as long as the cluster's", grace=15)
    with pytest.raises(JobRejected, match=r"--grace is 16s.*at most 15s.*max_grace"):
        Bench(lending(), 1).add("longer", grace=16)


def test_max_grace_passes_down_from_the_root(tmp_path):
    (path := tmp_path / "cluster.toml").write_text(
        '[queues.root]\nmax_grace = "10m"\n[queues.a]\n[queues.b]\nmax_grace = "1m"\n'
        '[queues.c]\nmax_grace = "none"\n'
    )
    assert [q.max_grace for q in load_config(path).policy.root.children] == [600, 60, None]


def test_requeueing_needs_a_time_limit_which_may_be_the_queues():
    Bench(lending(default_time_limit=60), 1).add("job", on_time_limit=REQUEUE)
    for limit in (None, 1e-9):
        with pytest.raises(JobRejected, match="needs a --time-limit"):
            Bench(lending(), 1).add("job", on_time_limit=REQUEUE, time_limit=limit)


@pytest.mark.parametrize(
    ("asked", "reloaded", "expected"),
    [(120, 600, 120), (0, 600, 0), (None, 600, 15), (120, 30, 30), (120, None, 15), (None, 5, 5)],
)
def test_a_victim_gets_its_grace_within_the_present_bound(asked, reloaded, expected):
    bench = Bench(lending(max_grace=600), 1)
    bench.submit("borrower", grace=asked)
    bench.scheduler.configure(lending(max_grace=reloaded))
    bench.submit("owner", "owner")
    assert [victim.grace for victim in bench.preempt()] == [expected]
    assert bench.why("owner").estimated_start == pytest.approx(bench.now + expected, abs=2)


@pytest.mark.parametrize(
    ("flags", "backfills"),
    [
        ({}, True),
        ({"grace": 5}, True),
        ({"grace": 30}, False),
        ({"grace": 30, "on_time_limit": REQUEUE}, True),
        ({"grace": 70, "on_time_limit": REQUEUE}, False),
    ],
)
def test_a_job_backfills_only_if_its_grace_ends_in_time_too(flags, backfills):
    bench = Bench(policy(queue("a", max_grace=600)), 2)
    bench.submit("running", time_limit=100)
    bench.submit("wide", n=2)
    assert ("filler" in bench.submit("filler", time_limit=90, **flags)) is backfills


def test_the_estimate_counts_the_grace_that_follows_a_time_limit():
    bench = Bench(policy(queue("a", max_grace=600)), 1)
    bench.submit("running", time_limit=100, grace=60)
    bench.submit("next")
    assert bench.why("next").estimated_start == pytest.approx(bench.now + 160, abs=1)


def test_a_start_is_promised_at_the_limit_of_a_job_that_is_then_queued_again():
    bench = Bench(policy(), 1)
    bench.submit("running", time_limit=100, on_time_limit=REQUEUE)
    bench.submit("next")
    assert bench.why("next").estimated_start == bench.now + 100.5


@pytest.mark.parametrize("owner", [{"queue": "owner"}, {"queue": "a", "priority": 1}])
def test_the_cheapest_victims_go_first_though_they_are_the_oldest(owner):
    bench = Bench(lending(), 5)
    bench.submit("elastic", n=(1, 2))
    bench.submit("heeding")
    bench.submit("independent", n=[1])
    bench.submit("plain")
    bench.scheduler.set_heeds_notice("heeding", True)
    order = []
    for number in range(5):
        bench.submit(f"owner{number}", **owner)
        order += bench.round()
    assert order == ["elastic", "elastic", "heeding", "independent", "plain"]
