"""A node of a real Ray cluster whose memory fills up, and whose agent is frozen for good."""

import os
import sys

import psutil
import pytest
from ray.cluster_utils import Cluster as RayCluster
from support.cli import wait_until
from support.cluster import cluster_up, is_alive

from benchmarks.support import loopback
from shoal.node.memory import node_usage


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    loopback.require_confinement()
    machines = RayCluster()
    with pytest.MonkeyPatch.context() as patch:
        # Any large worker crosses this threshold. Ray's own monitor sleeps through the test.
        patch.setitem(os.environ, "RAY_memory_usage_threshold", "0.04")
        patch.setitem(os.environ, "RAY_memory_monitor_refresh_ms", "3600000")
        machines.add_node(num_cpus=2, include_dashboard=False, object_store_memory=80 << 20)
    with cluster_up(tmp_path_factory.mktemp("up"), flags=["--ray", machines.address]) as cluster:
        yield cluster
    machines.shutdown()


def test_the_worker_that_fills_a_node_fails_and_its_neighbour_goes_on(cluster):
    size = node_usage()[1] // 25
    neighbour = cluster.submit("sleep 600")
    before = cluster.await_running(neighbour)
    hog = [sys.executable, "-c", f"import time; data = b'x' * {size}; time.sleep(600)"]
    ended = cluster.wait(cluster.submit(hog))
    assert (ended.state, "running out of memory" in ended.reason) == ("failed", True)
    assert cluster.running(neighbour) == before
    cluster.client.cancel(neighbour)


def test_an_agent_that_is_frozen_with_all_its_processes_is_replaced(cluster):
    job = cluster.submit('[ "$SHOAL_RESTARTS" = 1 ] || exec sleep 600')
    worker = psutil.Process(cluster.await_running(job)[0].pid)
    frozen = [worker, *worker.parents()[:3]]
    for process in frozen:
        process.suspend()
    assert cluster.client.wait(job, 200).state == "succeeded"
    wait_until(lambda: not any(is_alive(process.pid) for process in frozen))
