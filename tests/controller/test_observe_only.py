"""The reports of what preemption would do, if it did not only observe."""

from support.cli import wait_until

CONFIG = """
    [queues.owner]
    capacity = 100
    [queues.borrower]
    capacity = 0
    [preemption]
    interval = "0.1s"
    observe_only = true
    [nodes.n]
    cpus = 2
"""


def test_would_be_victims_are_logged_once_and_shown_by_why(up):
    cluster = up(CONFIG)
    borrower = cluster.submit("sleep 600", queue="borrower", workers=2)
    cluster.await_running(borrower, 2)
    owner = cluster.submit("true", queue="owner", cpus=2)
    line = f"would stop 2 workers of job {borrower} for job {owner}"
    wait_until(lambda: line in cluster.log)
    assert f"2 workers of job {borrower}" in cluster.client.why(owner).message
    assert f"would lose 2 workers to job {owner}" in cluster.client.why(borrower).message

    cluster.client.cancel(cluster.submit("true", queue="borrower"))
    second = cluster.submit("true", queue="owner", cpus=2, priority=1)
    wait_until(lambda: f"for job {second}" in cluster.log)
    assert cluster.log.count(line) == 1
    for job in (owner, second):
        cluster.client.cancel(job)
    assert "would lose" not in cluster.client.why(borrower).message
    assert cluster.events(borrower, "worker_preempted") == []
