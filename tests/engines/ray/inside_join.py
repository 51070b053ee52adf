"""`shoal up --ray new` and `shoal join` on one machine, over loopback and with no flag."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support.cli import TIMEOUT, wait_until
from support.cluster import cluster_up, is_alive
from support.engine_contract import up_nodes
from support.joining import Joiner, bearing, ray_processes

from benchmarks.support import loopback


@pytest.fixture(autouse=True)
def as_a_user_has_it(monkeypatch):
    loopback.require_confinement()
    for name in [name for name in os.environ if name.startswith("RAY_") and name != "RAY_TMPDIR"]:
        monkeypatch.delenv(name)


def await_end(processes):
    assert processes
    wait_until(lambda: not any(is_alive(process.pid) for process in processes))


def test_a_machine_joins_works_and_leaves(tmp_path):
    with cluster_up(tmp_path, flags=["--ray", "new"]) as cluster:
        line = cluster.ok("nodes", "invite")
        machine = Joiner(cluster, line, "--label", "big")
        name = machine.joined()
        assert len(up_nodes(cluster)) == 2
        script = "trap 'touch notified; exit 1' TERM; env; echo ready; sleep 600 & wait"
        job = cluster.submit(script, node_label="big")
        assert cluster.await_running(job)[0].node == name
        wait_until(lambda: "ready" in cluster.client.logs(job))
        token = (cluster.home / "ray" / "token").read_text()
        assert token not in cluster.client.logs(job)
        assert not bearing(token) + bearing(shlex.split(line)[-1])
        # That is the part of Ray that asks the cloud metadata addresses.
        assert bearing("gcs_server")
        assert not bearing("dashboard/dashboard.py")
        listening = [c for c in psutil.net_connections() if c.status == psutil.CONN_LISTEN]
        assert {c.laddr.ip.removeprefix("::ffff:") for c in listening} <= {"127.0.0.1", "::1"}

        cluster.ok("nodes", "revoke", shlex.split(line)[-1])
        assert "revoked" in cluster.refused(*shlex.split(line)[1:])
        assert name in up_nodes(cluster)
        assert name in cluster.ok("nodes", "invitations")

        processes = machine.processes()
        machine.stop()
        assert (tmp_path / "notified").exists()
        assert not any(is_alive(process.pid) for process in processes)
        assert not cluster.events(job, "worker_lost")
        wait_until(lambda: len(cluster.client.nodes()) == 1)
        assert cluster.client.status(job).state == "queued"
        assert cluster.stop() == 0
        assert not ray_processes()
        assert not list(Path(os.environ["RAY_TMPDIR"]).glob("shoal*/p"))


@pytest.mark.long
@pytest.mark.timeout(400)
def test_machines_come_back_and_the_head_outlives_its_controller(tmp_path):
    with cluster_up(tmp_path, flags=["--ray", "new"]) as cluster:
        line = cluster.ok("nodes", "invite")
        first = Joiner(cluster, line, "--label", "a")
        name = first.joined()
        second = Joiner(cluster, line)
        assert second.joined() != name
        done = cluster.submit("echo kept", node_label="a")
        cluster.wait(done)

        head = (cluster.home / "ray" / "head.log").stat().st_ino
        running = cluster.submit("while [ ! -e go ]; do sleep 0.05; done", node_label="a")
        cluster.await_running(running)
        assert cluster.stop() == 0
        assert "head stays" in cluster.log
        cluster.start()
        cluster.restart()
        assert (cluster.home / "ray" / "head.log").stat().st_ino == head
        (tmp_path / "go").touch()
        assert cluster.wait(running).state == "succeeded"
        assert len(cluster.events(running, "worker_started")) == 1

        processes = first.processes()
        first.process.kill()
        await_end(processes)
        wait_until(lambda: len(cluster.client.nodes()) == 2)
        first = Joiner(cluster, line, "--label", "a")
        assert first.joined() == name
        assert cluster.client.logs(done) == "kept\n"

        # The head's machine reboots, and the others find the new head.
        second.stop()
        cluster.kill()
        (daemon,) = [p for p in bearing("managed.daemon") if p not in first.processes()]
        processes = [daemon, *daemon.children(recursive=True)]
        daemon.kill()
        await_end(processes)
        cluster.start()
        assert first.joined(times=2) == name
        assert cluster.wait(cluster.submit("true", node_label="a")).state == "succeeded"

        # Now it is gone for good.
        cluster.close()
        assert first.process.wait(2 * TIMEOUT) == 1
        assert "cannot reach the controller" in first.log
        assert not ray_processes()


@pytest.mark.long
@pytest.mark.timeout(300)
def test_the_head_needs_its_token_and_ends_when_nobody_needs_it(tmp_path):
    with cluster_up(tmp_path, flags=["--ray", "new"]) as cluster:
        (port,) = Path(os.environ["RAY_TMPDIR"]).glob("shoal*/p/port")
        other = cluster.env | {"SHOAL_HOME": str(tmp_path / "other"), "RAY_AUTH_MODE": "token"}
        other |= {"RAY_AUTH_TOKEN": "0" * 64, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        up = ["up", "--port", "0", "--ray", f"127.0.0.1:{port.read_text()}"]
        refused = subprocess.run(
            [sys.executable, "-m", "shoal", *up], env=other, capture_output=True, timeout=TIMEOUT
        )
        assert b"needs its token" in refused.stderr
        cluster.kill()
        (daemon,) = bearing("managed.daemon")
        daemon.wait(200)
        assert not ray_processes()
