"""What happens when an agent, a fork server or a supervisor is frozen with SIGSTOP.

Most of these wait out a timeout, so each test runs several such cases side by side.
"""

import signal
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import psutil
import pytest
from support.cli import shoal_running, wait_until
from support.cluster import cluster_up, is_alive

ONCE = '[ "$SHOAL_RESTARTS" = 1 ] || { mkdir "$SHOAL_SCRATCH"; exec sleep 600; }'


@dataclass
class Tree:
    """A job with one running worker, and the processes from that worker up to its agent."""

    job: str
    worker: psutil.Process
    supervisor: psutil.Process
    fork_server: psutil.Process
    agent: psutil.Process


@pytest.fixture
def freeze():
    frozen = []

    def freeze(*processes):
        for process in processes:
            frozen.append(process)
            process.suspend()

    yield freeze
    for process in frozen:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def labelled_nodes(*names, cpus=4):
    """Return a config with a node for each name, which has that name as its label."""
    return "".join(f'[nodes.{name}]\ncpus = {cpus}\nlabel = "{name}"\n' for name in names)


def start(cluster, script, **flags):
    job = cluster.submit(script, **flags)
    worker = psutil.Process(cluster.await_running(job)[0].pid)
    return Tree(job, worker, *worker.parents()[:3])


def kinds(cluster, job):
    return [event.type for event in cluster.client.events(job)]


def test_frozen_supervisors_and_fork_servers_are_replaced_at_no_cost_to_jobs(tmp_path, freeze):
    with cluster_up(tmp_path, "[preemption]\ngrace = 1\n[nodes.a]\ncpus = 16") as cluster:
        cancelled = start(cluster, "setsid sleep 600 & echo $! > daemon; sleep 600")
        idle = start(cluster, ONCE)
        finished = start(cluster, "until [ -e go ]; do sleep 0.1; done; echo result")
        limited = start(cluster, "sleep 600", time_limit=5)
        daemon = int(wait_until(lambda: (tmp_path / "daemon").read_text()))
        trees = [cancelled, idle, finished, limited]
        freeze(idle.fork_server, *(tree.supervisor for tree in trees))
        (tmp_path / "go").touch()
        cluster.client.cancel(cancelled.job)
        new, unwanted = cluster.submit("true"), cluster.submit("sleep 600")
        cluster.client.cancel(unwanted)

        assert cluster.wait(cancelled.job).state == "cancelled"
        assert not is_alive(cancelled.worker.pid)
        assert not is_alive(daemon)
        assert cluster.wait(unwanted).state == "cancelled"
        assert cluster.wait(new).state == "succeeded"
        assert cluster.wait(finished.job).workers[0].attempt == 0
        assert cluster.client.logs(finished.job) == "result\n"
        assert cluster.wait(idle.job).state == "succeeded"  # though it may not restart
        assert "frozen" in cluster.events(idle.job, "worker_lost")[0].reason
        assert "time limit" in cluster.wait(limited.job).reason
        for process in [idle.fork_server, idle.worker, *(tree.supervisor for tree in trees)]:
            wait_until(lambda process=process: not is_alive(process.pid))
        assert cluster.client.nodes()[0].held.cpus == 0


def test_work_that_finished_under_a_frozen_agent_does_not_run_again(tmp_path, freeze):
    script = "echo once >> ran; until [ -e go ]; do sleep 0.1; done"
    with cluster_up(tmp_path, "[nodes.a]\ncpus = 16") as cluster:
        cancelled = start(cluster, "sleep 600")
        modes = ["elastic", "gang", "independent"]
        jobs = [cluster.submit(script, workers=2, mode=mode) for mode in modes]
        pids = [worker.pid for job in jobs for worker in cluster.await_running(job, 2)]
        freeze(cancelled.agent)
        cluster.client.cancel(cancelled.job)
        (tmp_path / "go").touch()

        assert "node a is lost" in cluster.wait(cancelled.job).reason
        assert kinds(cluster, cancelled.job)[-2:] == ["worker_lost", "job_cancelled"]
        assert "may still be running" in cluster.events(cancelled.job, "job_cancelled")[0].reason
        wait_until(lambda: not any(map(is_alive, pids)))
        cancelled.agent.resume()
        for job in jobs:
            status = cluster.wait(job)
            assert (status.state, status.reason) == ("succeeded", "")
            assert status.started_at is not None
        assert len((tmp_path / "ran").read_text().split()) == 6
        wait_until(lambda: not is_alive(cancelled.worker.pid))


@pytest.mark.long
def test_a_node_that_is_frozen_for_good_loses_its_workers_and_comes_back(tmp_path, freeze):
    parts = {
        "a": ["agent"],
        "b": ["agent", "fork_server"],
        "c": ["agent", "supervisor"],
        "d": ["agent", "fork_server", "supervisor", "worker"],
    }
    with cluster_up(tmp_path, labelled_nodes(*parts)) as cluster:
        trees = {name: start(cluster, ONCE, node_label=name) for name in parts}
        scratch = partial(cluster.home.glob, "nodes/*/jobs/*/*.scratch")
        wait_until(lambda: len(list(scratch())) == len(parts))
        for name, tree in trees.items():
            freeze(*(getattr(tree, part) for part in parts[name]))
        for tree in trees.values():
            assert cluster.wait(tree.job).state == "succeeded"
            for process in (tree.worker, tree.supervisor, tree.fork_server, tree.agent):
                wait_until(lambda process=process: not is_alive(process.pid))
        wait_until(lambda: not any(scratch()))


def test_a_stopping_agent_does_not_wait_for_frozen_processes(tmp_path, freeze):
    with cluster_up(tmp_path, "[nodes.a]\ncpus = 1") as cluster:
        tree = start(cluster, "sleep 600")
        freeze(tree.supervisor, tree.fork_server)
        tree.agent.send_signal(signal.SIGTERM)
        for process in (tree.worker, tree.supervisor, tree.fork_server, tree.agent):
            wait_until(lambda process=process: not is_alive(process.pid))


def test_ctrl_c_ends_a_run_whose_whole_node_is_frozen(tmp_path, freeze):
    with shoal_running("--", "sh", "-c", "echo $$; exec sleep 600", cwd=tmp_path) as run:
        worker = psutil.Process(int(wait_until(lambda: run.stdout.split())[-1]))
        node = [worker, *worker.parents()[:3]]
        freeze(*node)
        run.press_ctrl_c()
        assert run.wait().code == 130, run
    wait_until(lambda: not any(is_alive(process.pid) for process in node))


def test_a_stopped_worker_is_woken_to_use_its_grace(tmp_path, freeze):
    with cluster_up(tmp_path, "[nodes.a]\ncpus = 1") as cluster:
        script = "trap 'touch saved; exit 1' TERM; touch ready; while :; do sleep 0.1; done"
        tree = start(cluster, script)
        wait_until((tmp_path / "ready").exists)
        freeze(tree.worker)
        cluster.client.cancel(tree.job)
        assert cluster.wait(tree.job).state == "cancelled"
        assert (tmp_path / "saved").exists()
