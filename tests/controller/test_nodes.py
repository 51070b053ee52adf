"""Tests of node labels, drains, lost nodes, node addresses and reloads of the config."""

import os
import signal
import sys

import pytest
from support.cli import wait_until
from support.cluster import is_alive

import shoal

TWO_NODES = """
    [nodes.a]
    cpus = 2
    [nodes.b]
    cpus = 2
"""


def nodes(cluster):
    return {node.name: node for node in cluster.client.nodes()}


def test_without_a_config_there_is_one_queue_and_this_machine(up):
    cluster = up()
    (node,) = cluster.json("nodes")
    assert (node["state"], node["capacity"]["cpus"]) == ("up", len(os.sched_getaffinity(0)))
    assert is_alive(node["pid"])
    assert [queue.name for queue in cluster.client.queues()] == ["default"]
    assert "without --config" in cluster.refused("reload")


def test_labels_and_drains_take_effect_at_once_and_outlast_a_restart(up):
    cluster = up(TWO_NODES)
    cluster.ok("nodes", "label", "b", "x")
    cluster.ok("nodes", "drain", "a")
    plain = cluster.submit("echo $SHOAL_NODE")
    cluster.restart()
    assert ["a", "drained"] in [row.split()[:2] for row in cluster.ok("nodes").splitlines()]
    assert cluster.ok("run", "--node-label", "x", "--", "sh", "-c", "echo $SHOAL_NODE") == "b\n"
    assert cluster.client.status(plain).state == "queued"
    cluster.ok("nodes", "resume", "a")
    assert cluster.wait(plain).workers[0].node == "a"
    assert "no node 'c'" in cluster.refused("nodes", "drain", "c")
    assert "is not a label" in cluster.refused("nodes", "label", "a", "x y")


def test_a_drains_reason_and_the_order_of_the_nodes_outlast_a_restart(up):
    cluster = up(TWO_NODES)
    cluster.ok("nodes", "drain", "a", "--reason", "a new\nfan")
    cluster.ok("nodes", "drain", "a", "--force")
    cluster.restart()
    nodes = cluster.client.nodes()
    assert [(node.name, node.drain_reason) for node in nodes] == [("a", "a new fan"), ("b", "")]
    assert "a: a new fan" in cluster.ok("nodes").splitlines()
    assert "Shorten it to 500" in cluster.refused("nodes", "drain", "b", "--reason", "x" * 501)
    cluster.ok("nodes", "resume", "a")
    assert [(node.draining, node.drain_reason) for node in cluster.client.nodes()] == [
        (False, "")
    ] * 2


def test_a_drain_lets_a_gang_finish_unless_forced(up):
    cluster = up(TWO_NODES)
    job = cluster.submit("sleep 600", workers=2)
    first = cluster.await_running(job, 2)
    cluster.client.drain(first[0].node)
    assert cluster.running(job) == first
    cluster.ok("nodes", "drain", first[0].node, "--force")
    wait_until(
        lambda: [w.attempt for w in cluster.running(job) if w.node != first[0].node] == [1, 1]
    )
    assert len(cluster.events(job, "worker_preempted")) == 2


def test_a_lost_node_costs_no_restart_and_comes_back(up):
    cluster = up(TWO_NODES)
    job = cluster.submit('echo "try $SHOAL_RESTARTS"; [ "$SHOAL_RESTARTS" = 1 ] || sleep 600')
    (worker,) = cluster.await_running(job)
    wait_until(lambda: cluster.client.logs(job))
    os.kill(nodes(cluster)[worker.node].pid, signal.SIGKILL)
    assert cluster.wait(job).state == "succeeded"
    assert len(cluster.events(job, "worker_lost")) == 1
    assert nodes(cluster)[worker.node].state == "lost"
    with pytest.raises(shoal.ShoalError, match="kept on a node that is lost"):
        cluster.client.logs(job)
    wait_until(lambda: nodes(cluster)[worker.node].state == "up")
    assert not is_alive(worker.pid)
    assert cluster.client.logs(job) == "try 0\ntry 1\n"


def test_a_silent_node_is_lost_and_its_workers_are_stopped_when_it_speaks_again(up):
    cluster = up(TWO_NODES)
    job = cluster.submit("sleep 600")
    (worker,) = cluster.await_running(job)
    agent = nodes(cluster)[worker.node].pid
    os.kill(agent, signal.SIGSTOP)
    wait_until(lambda: cluster.events(job, "worker_lost"))
    (replacement,) = cluster.await_running(job)
    os.kill(agent, signal.SIGCONT)
    wait_until(lambda: not is_alive(worker.pid))
    assert cluster.running(job) == [replacement]


def test_a_reload_changes_queues_and_nodes_without_stopping_jobs(up):
    cluster = up("[nodes.a]\ncpus = 2")
    job = cluster.submit("while [ ! -e go ]; do sleep 0.01; done")
    before, agent = cluster.await_running(job), nodes(cluster)["a"].pid
    queues = "[queues.default]\ncapacity = {}\n[queues.new]\ncapacity = {}\n"
    cluster.configure(queues.format(40, 60) + "[nodes.b]\ncpus = 2")
    cluster.ok("reload")
    assert cluster.wait(cluster.submit("true", queue="new")).workers[0].node == "b"
    assert cluster.running(job) == before

    bad = {queues.format(40, 70): "cluster.toml", "[queues.new]\ncapacity = 100": "default"}
    for text, words in bad.items():
        cluster.configure(text)
        assert words in (said := cluster.refused("reload"))
        assert "old config stays in force" in said
        assert [queue.guaranteed for queue in cluster.client.queues()] == [0.4, 0.6]

    assert nodes(cluster)["a"].draining
    (cluster.directory / "go").touch()
    assert cluster.wait(job).state == "succeeded"
    wait_until(lambda: list(nodes(cluster)) == ["b"] and not is_alive(agent))


def test_f13_ranks_on_two_nodes_advertise_their_nodes_addresses(up):
    cluster = up("""
        [nodes.a]
        cpus = 1
        address = "127.0.0.2"
        [nodes.b]
        cpus = 1
        address = "127.0.0.3"
    """)
    rank = """if True:
        import os, numpy, psutil, shoal
        world = shoal.world()
        sockets = [each for each in psutil.net_connections() if each.pid == os.getpid()]
        ends = [end.ip for each in sockets for end in (each.laddr, each.raddr) if end]
        print(world.allreduce(numpy.ones(1))[0], bool({"127.0.0.2", "127.0.0.3"} & set(ends)))
    """
    job = cluster.submit([sys.executable, "-c", rank], workers=2, env={"SHOAL_TRANSPORT": "tcp"})
    assert cluster.wait(job).state == "succeeded"
    assert cluster.client.logs(job) == "[0] 2.0 True\n[1] 2.0 True\n"
