"""Tests of usage accounting, the export of job history, and the deletion of old jobs."""

import csv
import json
import time

import psutil
import pytest
from support.cli import wait_until

CONFIG = """
    [queues.a]
    usage_half_life = "1d"
    [queues.b]
    [nodes.n]
    cpus = 2
    gpus = 1
"""
RETENTION_CONFIG = '[retention]\nfinished_jobs = "{}"\n[nodes.n]\ncpus = 1\ncount = 2'


def test_usage_counts_running_jobs_and_outlasts_the_controller(up):
    cluster = up(CONFIG)
    job = cluster.submit("sleep 600", client=cluster.client_of("ana"), queue="a", cpus=1.5, gpus=1)
    cluster.await_running(job)
    (so_far,) = cluster.client.usage()
    assert so_far.gpu_hours > 0
    cluster.restart()
    cluster.client.cancel(job)
    hours = cluster.wait(job).worker_seconds / 3600
    cluster.restart()
    assert hours > so_far.gpu_hours
    cpu, gpu = (pytest.approx(amount, rel=0.01) for amount in (1.5 * hours, hours))
    expected = {"user": "ana", "queue": "a", "cpu_hours": cpu, "gpu_hours": gpu}
    assert cluster.json("usage", "--since", "30d") == [expected]
    assert cluster.ok("usage").split()[:6] == [
        "USER",
        "QUEUE",
        "CPU-HOURS",
        "GPU-HOURS",
        "ana",
        "a",
    ]
    assert cluster.client.usage(until=time.time() - 7200) == []
    assert "such as 2026-03-01" in cluster.refused("usage", "--since", "01/02/2026")


def test_a_queue_remembers_its_users_across_a_restart(up):
    cluster = up(CONFIG)
    ana, bo = cluster.client_of("ana"), cluster.client_of("bo")
    cluster.wait(cluster.submit("true", client=ana, queue="a", cpus=2))
    blocker = cluster.submit("sleep 600", queue="a", cpus=2)
    jobs = [cluster.submit("true", client=client, queue="a", cpus=2) for client in (ana, bo)]
    cluster.restart()
    cluster.client.cancel(blocker)
    assert cluster.wait(jobs[0]).started_at > cluster.wait(jobs[1]).started_at


def test_an_export_replays_and_holds_no_formula(up):
    cluster = up(CONFIG)
    jobs = [
        cluster.submit("sleep 0.1", queue="a", workers=2, name='=HYPERLINK("x"),\n1'),
        cluster.submit("exit 1", queue="b", workers=3, mode="independent", memory="64MiB", gpus=1),
    ]
    held = [cluster.wait(job).worker_seconds for job in jobs]
    cluster.await_running(cluster.submit("sleep 600", queue="a", cpus=2))
    cluster.client.cancel(cluster.submit("true", queue="a"))
    (cluster.directory / "history.csv").write_text(text := cluster.ok("export"))
    rows = list(csv.DictReader(text.splitlines()))
    assert [row["state"] for row in rows] == ["succeeded", "failed", "cancelled"]
    assert rows[0]["name"] == '\'=HYPERLINK("x"), 1'
    assert 3 * float(rows[1]["duration"]) == pytest.approx(held[1], abs=0.001)
    found = json.loads(cluster.ok("simulate", "history.csv", "--config", "cluster.toml", "--json"))
    assert (found["completed"], found["skipped"], list(found["queues"])) == (2, 1, ["a", "b"])


def test_old_jobs_go_with_their_logs_even_from_a_node_that_was_away(up):
    cluster = up(RETENTION_CONFIG.format("forever"))
    running = cluster.submit("echo kept; sleep 600")
    cluster.await_running(running)
    old = cluster.wait(cluster.submit("echo old"))
    (node,) = (node for node in cluster.client.nodes() if node.name == old.workers[0].node)
    (logs,) = cluster.home.glob(f"nodes/*/jobs/{old.id}")
    psutil.Process(node.pid).kill()
    cluster.configure(RETENTION_CONFIG.format("1s"))
    cluster.client.reload()
    wait_until(lambda: [job.id for job in cluster.client.jobs()] == [running])
    assert "has been deleted" in cluster.refused("status", old.id)
    cluster.restart()
    wait_until(lambda: not logs.exists())
    assert cluster.client.logs(running) == "kept\n"
    assert cluster.client.usage()

    later = cluster.submit("echo later")
    assert int(later) > int(old.id)
    wait_until(lambda: "deleted 1 job" in cluster.log)
    wait_until(lambda: not list(cluster.home.glob(f"nodes/*/jobs/{later}")))
