"""Elastic training on Ray across a network partition, on three simulated hosts.

Each host is a network namespace with a Ray node. A bridge with no route out joins them.

This namespace is the first host, and has the bridge, Ray's head and the controller.
"""

import os
import secrets
import subprocess
import sys
from pathlib import Path

import psutil
from support import trainer, training
from support.cli import wait_until
from support.cluster import cluster_up, is_alive
from support.engine_contract import up_nodes
from support.hosts import HEAD, add_bridge, add_host, sh

from benchmarks.support import loopback


def start_ray(address, *flags, there=()):
    ray = [*there, Path(sys.executable).with_name("ray"), "start", *flags]
    sizes = ["--num-cpus=1", "--object-store-memory=80000000", f"--node-ip-address={address}"]
    subprocess.run([*ray, *sizes], check=True)


def test_training_is_bitwise_identical_when_a_host_is_cut_off_and_returns(tmp_path, monkeypatch):
    loopback.require_confinement()
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")  # it would keep Ray to loopback
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    add_bridge()
    start_ray(HEAD, "--head", "--include-dashboard=false")
    for number in 2, 3:
        # Ray keeps its node's address in this directory, so each host needs its own.
        there = add_host(number, f"{os.environ['RAY_TMPDIR']}/ray")
        start_ray(f"10.99.0.{number}", f"--address={HEAD}:6379", there=there)

    with cluster_up(tmp_path, flags=["--ray", f"{HEAD}:6379"]) as cluster:
        wait_until(lambda: len(up_nodes(cluster)) == 3)
        addresses = {name: node.address for name, node in up_nodes(cluster).items()}
        assert sorted(addresses.values()) == [HEAD, "10.99.0.2", "10.99.0.3"]
        # The leader is to be on a host that can be cut off.
        (first,) = [name for name, address in addresses.items() if address == HEAD]
        cluster.client.drain(first)
        settings = {"slow_until": "never", "options": {"iterations": None}}
        job = cluster.submit(training.command(settings), workers="2:3", max_restarts=0)

        def await_iterations(workers):
            def sizes():
                return [size.workers for size in cluster.client.status(job).workers_over_time]

            wait_until(lambda: sizes()[-1:] == [workers])
            done = len(trainer.read_journal(tmp_path, "update"))
            return wait_until(lambda: trainer.read_journal(tmp_path, "update")[done + 5 :])[-1]

        await_iterations(2)
        cluster.client.resume(first)
        slot = await_iterations(3)["worker"]
        workers = cluster.running(job)
        leader, here = workers[slot], next(w for w in workers if w.node == first)
        peers = {
            connection.raddr.ip
            for connection in psutil.net_connections()
            if connection.pid == here.pid and connection.raddr
        }
        assert addresses[leader.node] in peers - {HEAD}

        # Off the bridge, its packets vanish and nobody is told.
        cable = f"cable{addresses[leader.node][-1]}"
        sh(f"ip link set {cable} nomaster")
        assert await_iterations(2)["worker"] != slot
        assert is_alive(leader.pid)
        sh(f"ip link set {cable} master bridge0")
        wait_until(lambda: not is_alive(leader.pid))
        await_iterations(3)
        (tmp_path / "enough").touch()

        assert cluster.wait(job).state == "succeeded"
        assert [event.worker for event in cluster.events(job, "worker_lost")] == [slot]
        (result,) = training.leaders(tmp_path)
        alone = training.undisturbed({"options": {"iterations": result["rounds"]}})
        assert training.digests(tmp_path) == alone
