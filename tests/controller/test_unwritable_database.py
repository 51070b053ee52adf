"""Tests of what a controller says and does while its database cannot be written."""

import resource
from contextlib import contextmanager

import httpx
import pytest
from support.cli import TIMEOUT, wait_until

import shoal

CONFIG = "[queues.default]\n[queues.other]\n[nodes.n]\ncpus = 2"


@contextmanager
def unwritable(cluster):
    """Make the controller's writes fail. The limit is less than a page, but leaves it its log."""
    pid = cluster.process.pid
    limits = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (4000, limits[1]))
    yield
    resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)
    wait_until(lambda: get(cluster, "/health").status_code == 200)


def get(cluster, path):
    headers = {"Authorization": f"Bearer {cluster.token}"}
    return httpx.get(cluster.address + path, headers=headers, timeout=TIMEOUT, trust_env=False)


def test_every_view_shows_the_stored_state_and_says_that_it_waits_for_the_disk(up):
    cluster = up(CONFIG)
    client = cluster.client
    ending, running = (
        cluster.submit("until [ -e go ]; do sleep 0.05; done"),
        cluster.submit("sleep 600"),
    )
    for job in ending, running:
        cluster.await_running(job)
    waiting = cluster.submit("true", queue="other")
    with unwritable(cluster):
        used = client.usage()[0].cpu_hours
        (cluster.directory / "go").touch()
        wait_until(lambda: get(cluster, "/health").status_code == 503)
        # A periodic write may have failed first, before the worker had ended.
        wait_until(lambda: client.status(ending).workers[0].pid is None)
        states = {ending: "running", running: "running", waiting: "queued"}
        assert {job.id: job.state for job in client.jobs()} == states
        assert {job: client.status(job).state for job in states} == states
        assert "1 worker ended" in client.status(ending).reason
        assert "waits for the disk" in client.why(waiting).message
        assert client.usage()[0].cpu_hours >= used
        counts = {q.name: (q.running_jobs, q.waiting_jobs) for q in client.queues() if q.is_leaf}
        assert counts == {"default": (2, 0), "other": (0, 1)}
        for page in "/", "/jobs", f"/jobs/{running}", "/nodes", "/usage", "/docs":
            assert "wait for the disk" in get(cluster, page).text, page
        assert f'href="/jobs/{ending}"' in get(cluster, "/").text
        assert "shoal_database_writable 0.0" in get(cluster, "/metrics").text
        for path in "/nodes", "/queues", "/usage", "/jobs":
            assert "wait for the disk" in get(cluster, f"/api/v1{path}").headers["Shoal-Warning"]
        assert cluster.shoal("status", waiting).stderr.count("wait for the disk") == 1
    assert [cluster.wait(job).state for job in (ending, waiting)] == ["succeeded"] * 2
    assert "wait for the disk" not in get(cluster, "/").text
    assert "shoal_database_writable 1.0" in get(cluster, "/metrics").text


def test_a_request_that_was_refused_does_not_take_effect_later(up):
    cluster = up(CONFIG)
    client, ana = cluster.client, cluster.client_of("ana")
    running = cluster.submit("sleep 600")
    cluster.await_running(running)
    cluster.configure(f"{CONFIG}\n[queues.third]")
    requests = [
        lambda: client.cancel(running),
        lambda: cluster.submit("touch started"),
        lambda: client.drain("n", force=True),
        lambda: client.label("n", "big"),
        lambda: client.add_token("bo"),
        lambda: client.revoke_tokens("ana"),
        client.reload,
    ]
    # Each is the first write to fail, so the controller has had no warning.
    for request in requests:
        with unwritable(cluster):
            with pytest.raises(shoal.ShoalError, match="job database"):
                request()
            assert get(cluster, "/health").status_code == 503
    assert cluster.wait(cluster.submit("true")).state == "succeeded"
    assert [worker.leaving for worker in cluster.running(running)] == [None]
    assert not [event for event in client.events(int(running) + 1) if event.pid]
    assert not (cluster.directory / "started").exists()
    assert [(node.draining, node.label) for node in ana.nodes()] == [(False, "")]
    assert "bo" not in [user.name for user in client.users()]
    assert "third" not in [queue.name for queue in client.queues()]


def test_an_array_is_shown_as_stored_and_a_refused_one_never_runs(up):
    cluster = up(CONFIG)
    client = cluster.client
    array = cluster.submit("until [ -e go ]; do sleep 0.05; done", array="0-2%1")
    cluster.await_running(f"{array}_0")
    with unwritable(cluster):
        with pytest.raises(shoal.ShoalError, match="database"):
            cluster.submit("touch ran", array="0-999")
        assert [job.id for job in client.jobs()] == [array]
        assert [job.state for job in client.elements(array)] == ["running", "queued", "queued"]
    (cluster.directory / "go").touch()
    assert cluster.wait(array).state == "succeeded"
    wait_until(lambda: not client.jobs(history=0))
    assert not (cluster.directory / "ran").exists()
