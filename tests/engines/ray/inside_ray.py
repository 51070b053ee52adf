"""The Ray engine on a real Ray cluster, which has a head without CPUs and three nodes."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
import ray
from ray.cluster_utils import Cluster as RayCluster
from ray.experimental.internal_kv import _internal_kv_get
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from support.cli import wait_until
from support.cluster import Cluster, cluster_up
from support.engine_contract import QUEUES, EngineContract, up_nodes
from support.shells import check_shell_and_exec
from support.stand_in_gpus import UUIDS, with_gpus

from benchmarks.support import loopback
from shoal.engines.ray import placement_groups
from shoal.engines.ray.allocator import PlacementGroups
from shoal.records.nodes import NodeSpec
from shoal.resources import Resources

SMALL = {"object_store_memory": 80 << 20, "memory": 1 << 30}


class Machines:
    """A Ray cluster on this machine, to which tests add nodes and from which they remove them."""

    def __init__(self):
        self.ray = RayCluster()
        self.ray.add_node(num_cpus=0, include_dashboard=False, **SMALL)
        self.nodes = []

    def add(self, **options):
        start = partial(self.ray.add_node, **{"num_cpus": 2, **SMALL, **options})
        try:
            self.nodes.append(start())
        except Exception as error:
            # On a busy machine a raylet can give up on its own agent, after a fixed 15 seconds.
            if "timed out during startup" not in str(error):
                raise
            self.nodes.append(start())

    def remove(self, name):
        (node,) = [node for node in self.nodes if name.endswith(node.node_id[:8])]
        self.ray.remove_node(node)
        self.nodes.remove(node)


@pytest.fixture(scope="module")
def machines():
    loopback.require_confinement()
    generate = [Path(sys.executable).with_name("ray"), "get-auth-token", "--generate"]
    subprocess.run(generate, check=True, capture_output=True)
    machines = Machines()
    machines.add()
    machines.add(node_ip_address="127.0.0.2")
    machines.add(num_gpus=2, labels={"shoal/label": "x"})
    machines.with_gpus = machines.nodes[-1]
    ray.init(machines.ray.address, log_to_driver=False)
    yield machines
    ray.shutdown()
    machines.ray.shutdown()


@pytest.fixture(scope="module")
def cluster(machines, tmp_path_factory):
    flags = ["--ray", machines.ray.address]
    with cluster_up(tmp_path_factory.mktemp("cluster"), QUEUES, flags) as cluster:
        yield cluster


@ray.remote
class Neighbour:
    """An actor of another Ray program, which competes with shoal for resources."""

    def gpus(self):
        return [str(gpu) for gpu in ray.get_gpu_ids()]


def free(resource):
    return ray.available_resources().get(resource, 0)


def asked_of_autoscaler():
    return (_internal_kv_get(b"autoscaler_resource_request") or b"").count(b"CPU")


class TestRay(EngineContract):
    """The tests that every engine must pass, and those of sharing a cluster with Ray."""

    def test_a_shell_and_an_exec_are_real_terminals_with_the_jobs_gpu(self, cluster):
        assert len(check_shell_and_exec(cluster, "--gpus", 1, "--node-label", "x")) == 1

    def test_resources_stay_reserved_in_ray_while_the_controller_is_down(self, cluster):
        job = cluster.submit("while [ ! -e go ]; do sleep 0.05; done", workers=3)
        cluster.await_running(job, 3)
        cluster.kill()
        wait_until(lambda: free("CPU") == 3)
        (cluster.directory / "go").touch()
        cluster.start()
        cluster.wait(job)
        wait_until(lambda: free("CPU") == 6)

    def test_what_other_programs_hold_is_left_to_them(self, cluster):
        neighbour = Neighbour.options(num_cpus=1, num_gpus=1).remote()
        (theirs,) = ray.get(neighbour.gpus.remote())
        flags = {"gpus": 1, "node_label": "x"}
        first, second = (
            cluster.submit("echo $CUDA_VISIBLE_DEVICES; sleep 600", **flags) for _ in "12"
        )
        assert {wait_until(lambda: cluster.client.logs(first)).strip(), theirs} == {"0", "1"}
        wait_until(lambda: any(node.held_by_others.gpus == 1 for node in cluster.client.nodes()))
        wait_until(lambda: cluster.client.status(second).state == "queued")
        assert not cluster.events(second, "worker_started")
        ray.kill(neighbour)
        assert wait_until(lambda: cluster.client.logs(second)).strip() == theirs
        assert cluster.running(second)[0].attempt == 0

    def test_waiting_demand_goes_to_the_autoscaler_and_is_withdrawn(self, cluster):
        cluster.await_running(cluster.submit("sleep 600", workers=3), 3)
        waiting = cluster.submit("true", workers=4)
        wait_until(lambda: asked_of_autoscaler() == 7)
        cluster.client.cancel(waiting)
        wait_until(lambda: asked_of_autoscaler() == 0)

    def test_with_autoscaling_a_job_waits_for_a_node_that_is_yet_to_come(self, cluster, machines):
        submit = "submit", "--cpus", 2.5, "--node-label", "big", "--", "true"
        assert "no node has the label" in cluster.refused(*submit)
        cluster.flags.append("--autoscaling")
        cluster.restart()
        job = cluster.ok(*submit).strip()
        wait_until(lambda: asked_of_autoscaler() == 1)
        machines.add(num_cpus=3, labels={"shoal/label": "big"})
        ended = cluster.wait(job)
        assert ended.state == "succeeded"
        machines.remove(ended.workers[0].node)
        cluster.flags.remove("--autoscaling")  # or idle agents would leave during later tests
        cluster.restart()

    def test_a_node_gives_uuids_and_its_own_variables(self, cluster, machines, tmp_path):
        own = {"CUDA_VISIBLE_DEVICES": "3,GPU-b", "SHOAL_NODE_VARIABLES": "NIC,LIB"}
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (with_gpus(tmp_path) | own | {"NIC": "n", "LIB": "n"}).items():
                patch.setenv(name, value)
            machines.add(num_gpus=2, labels={"shoal/label": "cards"})
        wait_until(lambda: any(node.label == "cards" for node in up_nodes(cluster).values()))
        flags = {"workers": 2, "gpus": 1, "node_label": "cards", "env": {"LIB": "mine"}}
        job = cluster.submit("echo $CUDA_VISIBLE_DEVICES $SHOAL_GPUS $NIC $LIB", **flags)
        ended = cluster.wait(job)
        visible, *rest = cluster.client.logs(job, 1).split()
        machines.remove(ended.workers[0].node)
        assert sorted(visible.split(",")) == [UUIDS[1], UUIDS[3]]
        assert rest == ["1", "n", "mine"]

    def test_a_job_from_a_ray_task_gets_none_of_rays_variables(self, cluster):
        @ray.remote
        def submit(address, token):
            import shoal

            return shoal.Client(address, token).submit(["env", "-0"], cpus=2)

        job = cluster.wait(ray.get(submit.remote(cluster.address, cluster.token))).id
        found = dict(line.split("=", 1) for line in cluster.client.logs(job).split("\0") if line)
        assert found["OMP_NUM_THREADS"] == "2"
        assert {name for name in found.keys() - os.environ.keys() if "RAY" in name} == set()

    def test_workers_import_the_shoal_that_ray_shipped(self, cluster):
        job = cluster.submit([sys.executable, "-c", "import shoal; print(shoal.__file__)"])
        cluster.wait(job)
        assert "py_modules" in cluster.client.logs(job)


def test_a_stopped_controller_leaves_no_actor(cluster):
    def actors():
        return ray.util.list_named_actors(all_namespaces=True)

    wait_until(lambda: len(up_nodes(cluster)) == len(actors()) == 3)
    assert cluster.stop() == 0
    wait_until(lambda: not actors() and free("CPU") == 6)


def allocator_for(node):
    allocator = PlacementGroups()
    allocator.cluster = "test"
    if node is not None:
        allocator.nodes = {node.node_id: NodeSpec(name="n", resources=Resources.of(2, 1 << 30, 2))}
    return allocator


def test_an_allocation_waits_for_a_slow_ray_and_is_refused_by_a_full_node(machines, monkeypatch):
    monkeypatch.setattr(placement_groups, "_GRANT_TIMEOUT", 1)
    raylet = machines.with_gpus.all_processes["raylet"][0].process

    async def allocate():
        allocator = allocator_for(machines.with_gpus)
        raylet.send_signal(signal.SIGSTOP)
        asyncio.get_running_loop().call_later(2, raylet.send_signal, signal.SIGCONT)
        assert await allocator.allocate("a", "n", Resources.of(2)) == ()
        assert await allocator.allocate("b", "n", Resources.of(1)) is None
        # As after a restart, with a node that has left in the meantime.
        allocator = allocator_for(None)
        await allocator.keep_only({"a"})
        allocator.release("a")
        await allocator.close()

    try:
        asyncio.run(allocate())
    finally:
        raylet.send_signal(signal.SIGCONT)
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}


def test_a_gpu_in_use_inside_our_own_group_is_not_held_by_others(machines):
    async def allocate():
        allocator = allocator_for(machines.with_gpus)
        await allocator.allocate("a", "n", Resources.of(1, 0, 1))
        inside = PlacementGroupSchedulingStrategy(allocator._groups["a"].result().group)
        user = Neighbour.options(num_cpus=1, num_gpus=1, scheduling_strategy=inside).remote()
        await user.gpus.remote()
        wait_until(lambda: free("GPU") == 1 and free("CPU") == 5)
        assert await allocator.used_by_others() == {"n": Resources()}
        allocator.release("a")
        await allocator.close()

    asyncio.run(allocate())


def test_a_wrong_address_or_token_gets_one_line(machines, tmp_path):
    with closing(socket.socket()) as unused:
        unused.bind(("127.0.0.1", 0))
        nowhere = f"127.0.0.1:{unused.getsockname()[1]}"
        cases = [
            (nowhere, {}, "cannot reach Ray"),
            ("ray://127.0.0.1:10001", {}, "HOST:PORT"),
            (machines.ray.address, {"HOME": tmp_path}, "RAY_AUTH_TOKEN"),
            (machines.ray.address, {"RAY_AUTH_TOKEN": "wrong"}, "RAY_AUTH_TOKEN"),
        ]
        for address, env, words in cases:
            assert words in Cluster(tmp_path).refused("up", "--port", 0, "--ray", address, env=env)


def test_a_missing_extra_gets_one_line(tmp_path):
    script = "import sys; sys.modules['ray'] = None; import shoal.cli; shoal.cli.main()"
    command = [sys.executable, "-c", script, "up", "--port", "0", "--ray", "auto"]
    environment = os.environ | {"SHOAL_HOME": str(tmp_path)}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 1
    assert run.stderr.splitlines() == [
        'shoal: --ray needs the ray extra. In shoal\'s directory: pip install ".[ray]"'
    ]
