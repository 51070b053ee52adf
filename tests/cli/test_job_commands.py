"""The subcommands and `Client` methods for jobs, run against one cluster that the tests share."""

import json
import signal
import subprocess
import sys

import pytest
from support.cli import TIMEOUT, wait_until
from support.cluster import cluster_up, is_alive

import shoal

CONFIG = """
    [queues.default]
    capacity = 75
    [queues.capped]
    capacity = 25
    max_capacity = 25
    [preemption]
    grace = "1s"
    [nodes.n]
    cpus = 4
    memory = "8GiB"
    gpus = 2
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with cluster_up(tmp_path_factory.mktemp("cluster"), CONFIG) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared):
    yield shared
    for job in shared.client.jobs(history=0):
        shared.client.cancel(job.id)
        shared.wait(job.id)


def test_a_job_from_submission_to_its_records(cluster):
    script = 'echo "$PWD $GIVEN $SHOAL_JOB_ID"; echo oops >&2'
    job = cluster.ok("submit", "-n", 2, "--name", "two", "--", "sh", "-c", script, env={"GIVEN": 7})
    job = job.removesuffix("\n")
    assert cluster.ok("wait", job) == ""
    status = cluster.json("status", job)
    assert (status["id"], status["name"], status["state"]) == (job, "two", "succeeded")
    assert [(w["worker"], w["node"], w["state"]) for w in status["workers"]] == [
        (0, "n", "succeeded"),
        (1, "n", "succeeded"),
    ]
    assert status in cluster.json("jobs")
    line = f"{cluster.directory} 7 {job}\n"
    assert cluster.ok("logs", job) == f"[0] {line}[0] oops\n[1] {line}[1] oops\n"
    assert cluster.ok("logs", job, "--worker", 1) == f"{line}oops\n"
    events = [json.loads(line) for line in cluster.ok("events", job, "--json").splitlines()]
    assert [event["seq"] for event in events] == [1, 2, 3, 4, 5, 6]
    assert (events[0]["type"], events[-1]["type"]) == ("job_submitted", "job_succeeded")
    assert "job_succeeded" in cluster.ok("events", job)
    assert cluster.json("why", job)["reason"] == "succeeded"


def test_run_uses_the_controller_and_ctrl_c_cancels_the_job(cluster):
    done = cluster.shoal("run", "--", "sh", "-c", "echo $SHOAL_NODE; exit 7")
    assert (done.returncode, done.stdout) == (7, "n\n")
    script = "echo $$; exec sleep 600"
    with cluster.popen("run", "--", "sh", "-c", script, stdout=subprocess.PIPE) as run:
        pid = int(run.stdout.readline())
        run.send_signal(signal.SIGINT)
        assert run.wait(TIMEOUT) == 130
    assert not is_alive(pid)
    assert cluster.client.jobs()[-1].state == "cancelled"


def test_run_says_why_it_is_kept_waiting(cluster):
    blocker = cluster.submit("sleep 600", cpus=4)
    with cluster.popen("run", "--", "true", stderr=subprocess.PIPE, text=True) as run:
        assert "is queued: it needs 1 worker of 1 CPU" in run.stderr.readline()
        cluster.ok("cancel", blocker)
        assert run.wait(TIMEOUT) == 0


def test_f3_wait_fails_with_the_job_and_blames_the_right_worker(cluster):
    job = cluster.submit('[ "$RANK" = 0 ] && sleep 600; echo broken; exit 3', workers=2)
    done = cluster.shoal("wait", job)
    assert done.returncode == 3
    assert "worker 1 exited with code 3" in done.stderr
    assert "broken" in done.stderr


def test_f1_cancelling_ends_every_descendant_and_frees_the_slot(cluster):
    job = cluster.submit("trap '' TERM; sleep 600 & echo $!; setsid sleep 600 & echo $!; wait")
    pids = wait_until(lambda: len(found := cluster.client.logs(job).split()) == 2 and found)
    cluster.ok("cancel", job)
    assert cluster.wait(job).state == "cancelled"
    assert not any(is_alive(int(pid)) for pid in pids)
    assert cluster.json("nodes")[0]["held"]["cpus"] == 0
    assert "had already ended" in cluster.shoal("cancel", job).stderr


def test_f6_output_that_is_not_utf8_survives_every_route(cluster):
    job = cluster.submit(r"""
        printf 'first\n\200\377\000\342\202'
        while [ ! -e go ]; do sleep 0.01; done
        printf '\254\nlast\n'
    """)
    exact = b"first\n\x80\xff\x00\xe2\x82\xac\nlast\n"
    with cluster.popen("logs", job, "--follow", stdout=subprocess.PIPE) as follower:
        assert follower.stdout.read(11) == exact[:11]
        (cluster.directory / "go").touch()
        assert follower.stdout.read() == exact[11:]
    assert follower.returncode == 0
    assert cluster.ok("logs", job, text=False) == exact
    assert cluster.client.logs(job) == "first\n\ufffd\ufffd\0€\nlast\n"


def test_logs_and_tails_span_restarts(cluster):
    job = cluster.submit("echo a$SHOAL_RESTARTS; echo b$SHOAL_RESTARTS; exit 1", max_restarts=2)
    lines = ["a0", "b0", "a1", "b1", "a2", "b2"]
    assert b"".join(cluster.client.stream_logs(job, follow=True)).decode().split() == lines
    for count in range(8):
        assert cluster.client.logs(job, tail=count).split() == lines[max(0, 6 - count) :]


def test_f8_jobs_that_can_never_fit_are_refused_and_block_no_others(cluster):
    assert "5 CPUs" in (said := cluster.refused("submit", "--cpus", 5, "--", "true"))
    assert "4 CPUs" in said
    said = cluster.refused("submit", "-n", 2, "--queue", "capped", "--", "true")
    assert all(words in said for words in ["capped", "2 workers", "at most 1 CPU"]), said
    assert "nowhere" in cluster.refused("submit", "--node-label", "nowhere", "--", "true")
    assert "capped" in cluster.refused("submit", "--queue", "caped", "--", "true")
    assert cluster.wait(cluster.submit("true")).state == "succeeded"


def test_why_gives_the_jobs_ahead_and_a_start_from_time_limits(cluster):
    blocker = cluster.submit("sleep 600", cpus=3, time_limit="1h")
    cluster.await_running(blocker)
    ahead = cluster.submit("true", workers=4, time_limit="10m")
    behind = cluster.submit("true", workers=4)
    why = cluster.json("why", ahead)
    assert "4 workers of 1 CPU" in why["message"]
    started = cluster.client.status(blocker).started_at
    assert why["estimated_start"] == pytest.approx(started + 3600, abs=2)
    assert cluster.client.why(behind).jobs_ahead == [ahead]
    assert f"Jobs ahead of it: {ahead}" in cluster.ok("why", behind)
    assert cluster.json("status", ahead)["reservations"] == [{"node": "n", "workers": 4}]
    assert "resources for 4 workers on n" in cluster.ok("status", ahead)
    # Only a job that will end before the reservation starts may backfill the reserved CPU.
    kept_out, let_in = cluster.submit("true"), cluster.submit("true", time_limit="30m")
    assert cluster.wait(let_in).state == "succeeded"
    assert cluster.client.status(kept_out).state == "queued"


def test_limits_are_enforced_with_a_reason(cluster):
    hog = [sys.executable, "-c", "import time; kept = b'x' * (200 << 20); time.sleep(600)"]
    hungry, slow = cluster.submit(hog, memory="64MiB"), cluster.submit("sleep 600", time_limit=0.3)
    assert "over its limit of 64 MiB (raise --memory)" in cluster.shoal("wait", hungry).stderr
    assert "time limit of 0.3s" in cluster.wait(slow).reason


def test_jobs_that_run_together_have_different_gpus(cluster):
    jobs = [cluster.submit("echo $CUDA_VISIBLE_DEVICES; sleep 600", gpus=1) for _ in range(3)]
    seen = [wait_until(lambda job=job: cluster.client.logs(job)) for job in jobs[:2]]
    assert sorted(seen) == ["0\n", "1\n"]
    assert "GPU" in cluster.client.why(jobs[2]).message


def test_jobs_are_filtered_and_paged(cluster, monkeypatch):
    ended = [cluster.submit(command, queue="capped") for command in ["true", "false"] * 3]
    for job in ended:
        cluster.wait(job)
    running = cluster.submit("sleep 600", queue="capped")

    def listed(**filters):
        return [job.id for job in cluster.client.jobs(queue="capped", **filters)]

    monkeypatch.setattr("shoal.client.client.PAGE_SIZE", 2)
    assert listed(history=None) == [*ended, running]
    assert listed(history=3) == [*ended[3:], running]
    assert listed(state="failed") == ended[1::2]
    assert listed(user="nobody") == []
    assert cluster.client.jobs(queue="cap") == []


def test_a_name_cannot_control_the_terminal(cluster):
    job = cluster.submit("true", name="\x1b[2J[red]x\n")
    for shown in cluster.ok("jobs"), cluster.ok("status", job):
        assert r"\x1b[2J[red]x\n" in shown


@pytest.mark.parametrize("job", ["999999", "01", "..", "a/b", "é?#", "", "9" * 30])
def test_an_unknown_job_is_named(cluster, job):
    cluster.submit("true")
    for ask in cluster.client.status, cluster.client.cancel, cluster.client.events:
        with pytest.raises(shoal.ShoalError, match=r"there is no job .*`shoal jobs`"):
            ask(job)


def test_waiting_can_time_out(cluster):
    job = cluster.submit("sleep 600")
    with pytest.raises(TimeoutError, match=f"job {job} is still"):
        cluster.client.wait(job, timeout=0.05)
    assert "has no worker 1" in cluster.refused("logs", job, "--worker", 1)


def test_queues_have_the_same_shares_with_and_without_a_controller(cluster):
    expected = [("default", 0.75, 1.0), ("capped", 0.25, 0.25)]
    for flags in [], ["--config", cluster.config_file]:
        queues = cluster.json("queues", *flags)
        assert [(q["name"], q["guaranteed"], q["maximum"]) for q in queues] == expected
        assert "75%" in cluster.ok("queues", *flags)
