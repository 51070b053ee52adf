"""Tests of borrowing and preemption between queues, with real processes."""

import time

from support.cli import wait_until
from support.cluster import is_alive

OWNER_AND_BORROWER = """
    [queues.owner]
    capacity = 100
    [queues.borrower]
    capacity = 0
    [preemption]
    interval = "0.1s"
    grace = "1s"
    [nodes.n]
    cpus = 2
"""


def test_f1_preemption_ends_every_descendant(up):
    cluster = up(OWNER_AND_BORROWER)
    script = "trap '' TERM; sleep 600 & echo $!; setsid sleep 600 & echo $!; wait"
    borrower = cluster.submit(script, queue="borrower", cpus=2)
    pids = wait_until(lambda: len(found := cluster.client.logs(borrower).split()) == 2 and found)
    cluster.await_running(cluster.submit("sleep 600", queue="owner", cpus=2))
    assert not any(is_alive(int(pid)) for pid in pids)
    assert cluster.client.status(borrower).state == "queued"


def test_f2_a_rank_that_will_not_leave_is_killed_before_anyone_takes_its_resources(up):
    cluster = up(OWNER_AND_BORROWER)
    stubborn = """
        [ "$RANK" = 0 ] && exec sleep 600
        trap '' TERM
        while :; do echo "gang $SHOAL_RESTARTS" >> trace; sleep 0.02; done
    """
    gang, trace = cluster.submit(stubborn, queue="borrower", workers=2), cluster.directory / "trace"
    trace.touch()
    for attempt in range(3):
        wait_until(lambda attempt=attempt: f"gang {attempt}" in trace.read_text())
        owner = cluster.submit("echo owner >> trace; sleep 0.1", queue="owner")
        assert cluster.wait(owner).state == "succeeded"
    cluster.await_running(gang, 2)
    lines = trace.read_text().splitlines()
    turns = [line for before, line in zip([None, *lines], lines, strict=False) if line != before]
    assert turns[:6] == ["gang 0", "owner", "gang 1", "owner", "gang 2", "owner"]
    preempted = cluster.events(gang, "worker_preempted")
    assert [(event.worker, event.signal) for event in preempted] == [(0, 15), (1, 9)] * 3
    assert all(worker.failures == 0 for worker in cluster.client.status(gang).workers)


def test_status_shows_the_victims_and_the_resources_reserved_for_the_owner(up):
    cluster = up(OWNER_AND_BORROWER.replace('"1s"', '"10m"'))
    script = "trap '' TERM; echo up; while [ ! -e go ]; do sleep 0.01; done; exit 1"
    borrower = cluster.submit(script, queue="borrower", workers=2, mode="independent")
    wait_until(lambda: cluster.client.logs(borrower).count("up") == 2)
    owner = cluster.submit("true", queue="owner")
    wait_until(lambda: any(worker.leaving for worker in cluster.running(borrower)))
    spared, victim = cluster.json("status", borrower)["workers"]
    assert (spared["leaving"], victim["leaving"]["for_job"]) == (None, owner)
    assert f"marked as a victim for job {owner}" in cluster.ok("status", borrower)
    assert cluster.json("status", owner)["reservations"] == [{"node": "n", "workers": 1}]
    assert cluster.client.why(owner).reason == "preempting"
    cluster.restart()
    assert cluster.client.why(owner).reason == "preempting"
    assert cluster.client.status(borrower).workers[0].leaving is None
    (cluster.directory / "go").touch()
    assert cluster.wait(owner).state == "succeeded"


def test_f9_gangs_are_not_starved_by_a_stream_of_small_jobs(up):
    """Small jobs keep arriving until both gangs have run, and none overtakes the first gang."""
    cluster = up("[nodes.n]\ncpus = 4")
    small = [cluster.submit("sleep 0.4") for _ in range(8)]
    gangs = [cluster.submit("sleep 0.4", workers=3) for _ in range(2)]
    while not all(cluster.client.status(gang).state == "succeeded" for gang in gangs):
        assert len(small) < 300
        small.append(cluster.submit("sleep 0.4"))
        time.sleep(0.08)
    first, second = (cluster.client.status(gang).started_at for gang in gangs)
    later = [cluster.client.status(job).started_at for job in small[8:]]
    assert first <= second
    assert not any(start is not None and start < first for start in later)
    for gang in gangs:
        assert len(cluster.events(gang, "worker_started")) == 3


def test_f10_preemption_settles_in_one_round(up):
    cluster = up("""
        [queues.a]
        capacity = 50
        [queues.b]
        capacity = 50
        [queues.c]
        capacity = 0
        [preemption]
        interval = "0.05s"
        [nodes.n]
        cpus = 6
    """)
    first = [cluster.submit("sleep 600", queue=queue) for queue in "aaaaac"]
    for job in first:
        cluster.await_running(job)

    def evictions_once_settled():
        time.sleep(1)  # twenty more preemption rounds, in which nothing may happen
        return [len(cluster.events(job, "worker_preempted")) for job in first]

    urgent = cluster.submit("sleep 600", queue="a", priority=10)
    cluster.await_running(urgent)
    assert sorted(evictions_once_settled()) == [0, 0, 0, 0, 0, 1]
    cluster.await_running(cluster.submit("sleep 600", queue="b", workers=3), 3)
    assert sorted(evictions_once_settled()) == [0, 0, 1, 1, 1, 1]
    assert not cluster.events(urgent, "worker_preempted")
