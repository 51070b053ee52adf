"""Three simulated hosts form a cluster from the printed line, and train one elastic job.

The controller's certificate is one that no other host trusts, for a name that none can look up.
"""

import os
import socket
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import trustme
from support import trainer, training
from support.cli import wait_until
from support.cluster import cluster_up
from support.engine_contract import up_nodes
from support.hosts import HEAD, add_bridge, add_host
from support.joining import Joiner

import shoal
from benchmarks.support import loopback


@contextmanager
def traffic_on_bridge():
    """Yield a list that collects the frames on this test's own bridge."""
    frames, done = [], threading.Event()
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)) as tap:
        tap.bind(("bridge0", 0))
        tap.settimeout(0.1)

        def collect():
            while not done.is_set():
                with suppress(TimeoutError):
                    frames.append(tap.recv(1 << 16))

        thread = threading.Thread(target=collect)
        thread.start()
        try:
            yield frames
        finally:
            done.set()
            thread.join()


@pytest.mark.timeout(500)
def test_the_bits_are_unchanged_when_a_host_leaves_and_joins_again(tmp_path, monkeypatch):
    loopback.require_confinement()
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
    add_bridge()
    # Each host has a temporary directory and a SHOAL_HOME of its own.
    (disk := Path(os.environ["TMPDIR"], "d")).mkdir()
    own = {"TMPDIR": str(disk), "RAY_TMPDIR": str(disk)}
    hosts = [add_host(number, disk) for number in (2, 3)]
    pem = tmp_path / "head.pem"
    trustme.CA().issue_cert("head.example").private_key_and_cert_chain_pem.write_to_path(pem)
    flags = ["--ray", "new", "--host", "0.0.0.0", "--cert", pem, "--key", pem]

    with cluster_up(tmp_path, flags=flags, env=own) as cluster:
        monkeypatch.setenv("SHOAL_HOME", str(cluster.home))
        cluster.client = shoal.Client()
        line = cluster.ok("nodes", "invite")
        assert f"://{HEAD}:" in line

        def join(there):
            return Joiner(cluster, line, there=there, env={"SHOAL_HOME": str(disk / "home")})

        with traffic_on_bridge() as frames:
            machines = [join(there) for there in hosts]
            names = [machine.joined() for machine in machines]
        secrets = [(cluster.home / "ray" / "token").read_bytes(), b"shoal_join_"]
        in_clear = [any(secret in frame for frame in frames) for secret in secrets]
        assert len(frames) > 100
        assert in_clear == [False, False]
        nodes = up_nodes(cluster)
        assert sorted(node.address for node in nodes.values()) == [HEAD, "10.99.0.2", "10.99.0.3"]

        cpus = min(node.capacity.cpus for node in nodes.values())
        settings = {"slow_until": "never", "options": {"iterations": None}}
        job = cluster.submit(training.command(settings), workers="2:3", cpus=cpus, max_restarts=0)

        def await_iterations(workers):
            def sizes():
                return [size.workers for size in cluster.client.status(job).workers_over_time]

            wait_until(lambda: sizes()[-1:] == [workers])
            done = len(trainer.read_journal(tmp_path, "update"))
            wait_until(lambda: trainer.read_journal(tmp_path, "update")[done + 5 :])

        await_iterations(3)
        assert {worker.node for worker in cluster.running(job)} == nodes.keys()
        machines[0].stop()
        await_iterations(2)
        assert join(hosts[0]).joined() == names[0]
        await_iterations(3)
        (tmp_path / "enough").touch()

        assert cluster.wait(job).state == "succeeded"
        assert not cluster.events(job, "worker_lost")
        (result,) = training.leaders(tmp_path)
        alone = training.undisturbed({"options": {"iterations": result["rounds"]}})
        assert training.digests(tmp_path) == alone
