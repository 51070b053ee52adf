"""Real jobs that cross their time limits, are resumed after one, or have a grace of their own."""

import sys
import time

import pytest
from support.cli import shoal_run, wait_until

from shoal.errors import Forbidden, JobRejected
from shoal.protocol.home import Home

CONFIG = "[nodes.n]\ncpus = 2\n"
# Two calls, of which the second goes on until the file `enough` exists. Each update is journalled.
SCRIPT = """
import os, time, shoal

def count(name, is_done):
    def update(state, _):
        time.sleep(0.02)
        with open(name, "a") as journal:
            print(state, file=journal)
        return shoal.Done(state + 1) if is_done(state) else state + 1
    return shoal.iterate(0, partitions=1, load=int, map=lambda *_: 1, update=update).state

first = count("first", lambda state: state == 2)
print(first, count("second", lambda _: os.path.exists("enough")))
"""
COMMAND = [sys.executable, "-c", SCRIPT]


def journal(cluster, name):
    path = cluster.directory / name
    return [int(line) for line in path.read_text().split()] if path.exists() else []


def finish_without_a_repeat(cluster, job):
    (cluster.directory / "enough").touch()
    assert cluster.wait(job).state == "succeeded"
    second = journal(cluster, "second")
    assert journal(cluster, "first") == [0, 1, 2]
    assert second == list(range(len(second)))
    assert cluster.client.logs(job).split()[-2:] == ["3", str(len(second))]


def test_training_crosses_time_limits_and_repeats_no_iteration(up):
    cluster = up(CONFIG)
    job = cluster.submit(COMMAND, time_limit=6, grace=10, on_time_limit="requeue")
    wait_until(lambda: journal(cluster, "second"))
    before = len(cluster.events(job, "job_requeued"))
    wait_until(lambda: len(cluster.events(job, "job_requeued")) >= before + 2)
    shown = cluster.ok("status", job)
    assert "6s, then queued again" in shown
    assert "10s" in shown
    finish_without_a_repeat(cluster, job)


def test_a_job_that_failed_at_its_limit_can_be_resumed_as_long_as_its_record_is_kept(up):
    cluster = up(CONFIG)
    failed = cluster.submit(COMMAND, time_limit=6)
    with pytest.raises(JobRejected, match="is still"):
        cluster.submit(COMMAND, resume=failed)
    assert cluster.wait(failed).reason.endswith(f"submit it again with --resume {failed}")
    cluster.restart()
    other = cluster.client_of("bo")
    assert other.status(failed).reason.endswith(f"--resume {failed}")
    with pytest.raises(Forbidden, match="only they may resume it"):
        cluster.submit(COMMAND, resume=failed, client=other)
    job = cluster.ok("submit", "--resume", failed, "--", *COMMAND).strip()
    finish_without_a_repeat(cluster, job)
    with pytest.raises(JobRejected, match="has no checkpoint"):
        cluster.submit(COMMAND, resume=job)

    kept = [path.parent.name for path in cluster.home.rglob("*.safetensors")]
    assert set(kept) == {failed}
    cluster.configure(CONFIG + '[retention]\nfinished_jobs = "1s"')
    cluster.client.reload()
    wait_until(lambda: not (Home(cluster.home).checkpoints / failed).exists())


def test_without_a_cluster_any_grace_works_and_an_exit_0_at_the_notice_is_no_success(tmp_path):
    script = "[ -e told ] && exit; trap 'touch told; exit 0' TERM; while :; do sleep 0.1; done"
    flags = "--grace", "1h", "--time-limit", "2s", "--on-time-limit", "requeue"
    run = shoal_run(*flags, "--", "sh", "-c", script, cwd=tmp_path)
    assert run.code == 0, run
    assert run.count("job_requeued") >= 1
    assert "needs the cluster" in shoal_run("--resume", "1", "true", cwd=tmp_path).stderr


def test_a_gang_that_heeds_the_notice_is_preempted_first_and_saves_past_the_clusters_grace(up):
    cluster = up("""
        [queues.root]
        max_grace = "1m"
        [queues.owner]
        capacity = 100
        [queues.borrower]
        capacity = 0
        [preemption]
        grace = "0.2s"
        [nodes.n]
        cpus = 2
    """)
    script = (
        "import shoal, time\n"
        "while not shoal.should_stop(): open('heeds', 'w').close(); time.sleep(0.05)\n"
        "time.sleep(1); open('saved', 'w').close(); shoal.requeue()"
    )
    heeding = cluster.submit([sys.executable, "-c", script], queue="borrower", grace="1m")
    newer = cluster.submit("sleep 600", queue="borrower")
    wait_until((cluster.directory / "heeds").exists)
    cluster.await_running(newer)
    assert cluster.wait(cluster.submit("test -e saved", queue="owner")).state == "succeeded"
    assert [len(cluster.events(job, "job_requeued")) for job in (heeding, newer)] == [1, 0]
    assert "max_grace" in cluster.refused("submit", "--queue", "owner", "--grace", "2m", "true")


def test_max_grace_bounds_the_grace_of_a_users_cancel_and_not_of_an_admins(up):
    cluster = up('[queues.default]\ncapacity = 100\nmax_grace = "1m"\n' + CONFIG)
    user = cluster.client_of("bo")
    for client, longest in (user, 60), (cluster.client, 3000):
        script = f"trap '' TERM; touch {longest}; sleep 600"
        job = cluster.submit(script, client=user)
        wait_until((cluster.directory / str(longest)).exists)
        client._jobs.cancel(job, grace=3000)
        left = client.status(job).workers[0].leaving.kill_at - time.time()
        assert longest - 50 < left < longest + 1
        client._jobs.cancel(job, grace=0)
