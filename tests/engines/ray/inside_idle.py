"""Idle agents on a real Ray cluster, judged by the node states that Ray's autoscaler reads."""

import pytest
import ray
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.cluster_utils import Cluster as RayCluster
from ray.core.generated.autoscaler_pb2 import NodeStatus
from support.cli import wait_until
from support.cluster import cluster_up

from benchmarks.support import loopback
from shoal.errors import Unavailable


@pytest.fixture
def machines():
    loopback.require_confinement()
    machines = RayCluster()
    machines.add_node(num_cpus=0, include_dashboard=False, object_store_memory=80 << 20)
    yield machines
    machines.shutdown()


def test_ray_sees_an_empty_node_as_idle_and_work_brings_its_agent_back(machines, tmp_path):
    idle = machines.add_node(num_cpus=1, object_store_memory=80 << 20)
    busy = machines.add_node(num_cpus=1, object_store_memory=80 << 20, labels={"shoal/label": "x"})
    gcs = ray._raylet.GcsClient(address=machines.address)

    def is_idle(node):
        states = {s.node_id.hex(): s.status for s in get_cluster_resource_state(gcs).node_states}
        return states[node.node_id] == NodeStatus.IDLE

    def await_idle():
        wait_until(lambda: not is_idle(idle))
        wait_until(lambda: is_idle(idle), timeout=120)

    with cluster_up(tmp_path, flags=["--ray", machines.address, "--autoscaling"]) as cluster:
        neighbour = cluster.submit("sleep 900", node_label="x")
        before = cluster.await_running(neighbour)
        first = cluster.wait(cluster.submit("echo first")).id
        await_idle()
        assert [node.state for node in cluster.client.nodes()] == ["up", "up"]

        second = cluster.wait(cluster.submit("echo second"))
        assert (second.state, cluster.events(second.id, "worker_lost")) == ("succeeded", [])
        await_idle()

        assert cluster.client.logs(first) == "first\n"
        await_idle()
        assert (is_idle(busy), cluster.running(neighbour)) == (False, before)
        assert "is lost" not in cluster.log

        machines.remove_node(idle)
        wait_until(lambda: len(cluster.client.nodes()) == 1, timeout=120)
        with pytest.raises(Unavailable, match="missing"):
            cluster.client.logs(first)
