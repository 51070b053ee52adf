"""The tests that every engine (a source of nodes, such as this machine or Ray) must pass.

A subclass gives two fixtures, which its tests share. `cluster` has three nodes of 2 CPUs: two
plain ones, and one labelled x with 2 GPUs. `machines` can `add()` or `remove(name)` a plain one.
"""

import os
import signal
import sys

import pytest
from support import trainer, training
from support.cli import wait_until
from support.cluster import is_alive

QUEUES = """
    [queues.default]
    capacity = 0
    [queues.owner]
    capacity = 100
    [preemption]
    interval = "0.1s"
"""


def up_nodes(cluster):
    return {node.name: node for node in cluster.client.nodes() if node.state == "up"}


class EngineContract:
    """The base class of each engine's tests: placement, preemption, restarts and lost nodes."""

    @pytest.fixture(autouse=True)
    def _start_afresh(self, cluster, tmp_path):
        cluster.directory = tmp_path
        wait_until(lambda: len(up_nodes(cluster)) == 3)
        yield
        for job in cluster.client.jobs(history=0):
            cluster.client.cancel(job.id)
            cluster.wait(job.id)

    def test_nodes_have_their_resources_and_labels(self, cluster):
        nodes = up_nodes(cluster).values()
        found = sorted((node.label, node.capacity.cpus, node.capacity.gpus) for node in nodes)
        assert found == [("", 2, 0), ("", 2, 0), ("x", 2, 2)]
        assert all(node.capacity.memory and is_alive(node.pid) for node in nodes)

    def test_a_labelled_job_lands_only_on_its_node(self, cluster):
        (labelled,) = [name for name, node in up_nodes(cluster).items() if node.label]
        flags = {"workers": 4, "mode": "independent"}
        with_label = cluster.wait(cluster.submit("true", node_label="x", **flags))
        without = cluster.wait(cluster.submit("true", **flags))
        assert {worker.node for worker in with_label.workers} == {labelled}
        assert labelled not in {worker.node for worker in without.workers}

    def test_a_gang_is_spread_over_its_nodes_again_after_a_restart(self, cluster):
        script = """
            echo $RANK $LOCAL_RANK $LOCAL_WORLD_SIZE $GROUP_RANK $GROUP_WORLD_SIZE
            touch $SHOAL_RESTARTS-$RANK
            [ $SHOAL_RESTARTS = 1 ] && exit
            until [ -e 0-0 -a -e 0-1 -a -e 0-2 ]; do sleep 0.05; done
            exit 1
        """
        ended = cluster.wait(cluster.submit(script, workers=3, nodes=2, cpus=0.5, max_restarts=1))
        assert (ended.state, ended.nodes) == ("succeeded", 2)
        for rank, line in enumerate(["0 0 2 0 2", "1 1 2 0 2", "2 0 1 1 2"]):
            assert cluster.client.logs(ended.id, rank).splitlines() == [line, line]
        assert "on only 2 nodes" in cluster.refused("submit", "--nodes", 3, "--", "true")

    def test_a_gang_sees_all_its_gpus_and_fractions_and_memory_can_be_asked(self, cluster):
        flags = {"workers": 2, "gpus": 1, "cpus": 0.75, "memory": "64MiB", "node_label": "x"}
        job = cluster.wait(cluster.submit("echo $CUDA_VISIBLE_DEVICES", **flags)).id
        first, second = (cluster.client.logs(job, worker) for worker in (0, 1))
        assert first == second
        assert sorted(first.strip().split(",")) == ["0", "1"]

    def test_workers_start_as_a_shell_would_start_them(self, cluster):
        job = cluster.submit("nice; cat /proc/self/oom_score_adj; grep SigBlk /proc/self/status")
        cluster.wait(job)
        niceness, oom_score, _, blocked = cluster.client.logs(job).split()
        assert (int(niceness), int(oom_score), int(blocked, 16)) == (os.nice(0), 0, 0)

    def test_a_gang_spans_nodes_in_a_shipped_directory(self, cluster, tmp_path):
        (tmp_path / "code").mkdir()
        (tmp_path / "code/rank.py").write_text(
            "import os, numpy, shoal\n"
            "print(shoal.world().allreduce(numpy.ones(1))[0], os.listdir(), os.getcwd())"
        )
        job = cluster.client.submit([sys.executable, "rank.py"], workers=4, ship=tmp_path / "code")
        assert cluster.wait(job).state == "succeeded"
        outputs = {cluster.client.logs(job, worker) for worker in range(4)}
        assert len(outputs) == 2
        assert all(output.startswith("4.0 ['rank.py'] /") for output in outputs)

    def test_a_shipped_jobs_output_file_is_fetched(self, cluster, tmp_path):
        (code := tmp_path / "empty").mkdir()
        job = cluster.client.submit(["echo", "hello"], ship=code, output="logs/{name}")
        assert cluster.wait(job).state == "succeeded"
        assert (cluster.client.fetch(job, "logs", code) / "echo").read_text() == "hello\n"

    def test_a_held_array_runs_within_its_limit_and_then_the_job_after_it(self, cluster):
        element = "mkdir alone && echo $SHOAL_ARRAY_INDEX >> done && rmdir alone"
        array = cluster.submit(element, array="1-4%1", hold=True)
        last = cluster.submit("cat done", after=[array])
        cluster.client.release(array)
        assert cluster.wait(last).state == "succeeded"
        assert cluster.client.logs(last).split() == ["1", "2", "3", "4"]

    def test_a_borrower_is_preempted(self, cluster):
        borrower = cluster.submit("sleep 600", workers=4)
        cluster.await_running(borrower, 4)
        assert cluster.wait(cluster.submit("true", queue="owner", workers=3)).state == "succeeded"
        cluster.await_running(borrower, 4)
        assert len(cluster.events(borrower, "worker_preempted")) == 4
        assert len(cluster.events(borrower, "job_requeued")) == 1

    def test_a_new_controller_adopts_the_running_workers(self, cluster):
        job = cluster.submit("echo a; while [ ! -e go ]; do sleep 0.05; done; echo b", workers=4)
        workers, nodes = cluster.await_running(job, 4), up_nodes(cluster)
        waiting = cluster.submit("true")
        cluster.restart()
        assert cluster.running(job) == workers
        assert {n.pid for n in up_nodes(cluster).values()} == {n.pid for n in nodes.values()}
        (cluster.directory / "go").touch()
        assert cluster.wait(job).state == cluster.wait(waiting).state == "succeeded"
        assert cluster.client.logs(job, 3) == "a\nb\n"

    def test_a_gang_that_loses_a_node_is_queued_again_and_a_new_node_is_used(
        self, cluster, machines
    ):
        job = cluster.submit('[ "$SHOAL_RESTARTS" = 1 ] || sleep 600', workers=4)
        before = {worker.node for worker in cluster.await_running(job, 4)}
        machines.remove(min(before))
        wait_until(lambda: cluster.client.status(job).state == "queued")
        machines.add()
        ended = cluster.wait(job)
        assert ended.state == "succeeded"
        assert len({worker.node for worker in ended.workers} - before) == 1
        assert len(cluster.events(job, "worker_lost")) == 2
        wait_until(lambda: min(before) not in [node.name for node in cluster.client.nodes()])

    def test_an_elastic_job_that_loses_a_node_ends_bitwise_identical(self, cluster, machines):
        settings = {"faults": [{"at": "update", "iteration": 5, "do": "pause"}]}
        job = cluster.submit(training.command(settings), workers="2:4", max_restarts=0)
        wait_until(lambda: training.fired(cluster.directory))
        (leader,) = [entry["worker"] for entry in trainer.read_journal(cluster.directory, "fault")]
        machines.remove(cluster.running(job)[leader].node)
        assert cluster.wait(job).state == "succeeded"
        assert len(cluster.events(job, "worker_lost")) == 2
        assert training.digests(cluster.directory) == training.undisturbed(settings)
        assert len(training.leaders(cluster.directory)) == 1
        machines.add()

    def test_no_process_outlives_its_agent_and_the_agent_is_replaced(self, cluster):
        job = cluster.submit("setsid sh -c 'sleep 600 & echo $!; wait' & echo $! $$; wait")
        pids = wait_until(lambda: len(found := cluster.client.logs(job).split()) == 3 and found)
        agent = up_nodes(cluster)[cluster.running(job)[0].node]
        os.kill(agent.pid, signal.SIGKILL)
        wait_until(lambda: not any(is_alive(int(pid)) for pid in pids))
        wait_until(lambda: cluster.events(job, "worker_lost"))
        assert wait_until(lambda: up_nodes(cluster).get(agent.name)).pid != agent.pid
