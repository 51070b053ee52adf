"""A supervisor that runs several workers in turn: none inherits from, or pays for, another."""

import asyncio
import os
import signal
from contextlib import suppress

import psutil
import pytest
from support.cli import TIMEOUT, wait_until
from support.cluster import is_alive

from shoal.node import fork_client
from shoal.node.files import NodeFiles
from shoal.node.workers import Workers
from shoal.protocol.messages import Launch, Stop
from shoal.records.jobs import WorkerId


class Node:
    """An agent's table of workers, with a real fork server."""

    def __init__(self, root):
        self.files, self.reports, self.count = NodeFiles(root), asyncio.Queue(), 0
        self.workers = Workers(self.files, self.reports.put_nowait, None)

    async def start(self, script, **variables):
        self.count += 1
        launch = Launch(
            worker=WorkerId(str(self.count), 0, 0),
            command=("sh", "-c", script),
            directory=str(self.files.root),
            environment={"PATH": os.defpath, **variables},
        )
        self.workers.launch(launch)
        return await self.reports.get()

    async def run(self, script="", **variables):
        """Return a script's supervisor, its exit code and its output."""
        await self.start(f"echo $PPID; {script}", **variables)
        report = await self.reports.get()
        pid, _, output = self.files.log(report.worker).read_text().partition("\n")
        return int(pid), report.exit.code, output


@pytest.fixture
def on_node(tmp_path, monkeypatch):
    monkeypatch.setattr(fork_client, "_IDLE_TIMEOUT", TIMEOUT)

    async def play(scenario):
        node = Node(tmp_path)
        try:
            await asyncio.wait_for(scenario(node), TIMEOUT)
        finally:
            await node.workers.close()

    return lambda scenario: asyncio.run(play(scenario))


def test_workers_share_a_supervisor_and_nothing_else(on_node):
    async def scenario(node):
        pid, code, output = await node.run("setsid sleep 600 & echo $! >&2; exit 3", SECRET="a")
        assert code == 3
        assert not is_alive(int(output))
        open_files = psutil.Process(pid).num_fds()
        for _ in range(5):
            assert await node.run("echo ${SECRET-none} >&2") == (pid, 0, "none\n")
        assert psutil.Process(pid).num_fds() == open_files

    on_node(scenario)


def test_a_late_stop_does_not_reach_the_next_worker(on_node):
    async def scenario(node):
        started = await node.start("echo $PPID; while [ ! -e go ]; do sleep 0.01; done")
        (node.files.root / "go").touch()
        wait_until(node.files.report(started.worker).exists)  # the agent has yet to hear of it
        node.workers.stop(Stop(started.worker, 0, 0))
        assert (await node.reports.get()).exit.code == 0
        pid = int(node.files.log(started.worker).read_text())
        assert await node.run("sleep 0.1") == (pid, 0, "")

    on_node(scenario)


@pytest.mark.parametrize("fault", ["killed", "terminated", "frozen", "orphaned"])
def test_an_idle_supervisor_that_is_unfit_is_ended_at_no_cost(on_node, fault):
    async def scenario(node):
        idle = psutil.Process((await node.run())[0])
        victim = idle.parent() if fault == "orphaned" else idle
        numbers = {"terminated": signal.SIGTERM, "frozen": signal.SIGSTOP}
        victim.send_signal(numbers.get(fault, signal.SIGKILL))
        wait_until(lambda: victim.status() == "stopped" if fault == "frozen" else is_gone(victim))
        pid, code, _ = await node.run()
        assert code == 0
        assert pid != idle.pid
        wait_until(lambda: is_gone(idle))

    on_node(scenario)


def test_a_supervisor_with_nothing_to_do_ends(on_node, monkeypatch):
    monkeypatch.setattr(fork_client, "_IDLE_TIMEOUT", 0.05)

    async def scenario(node):
        pid, *_ = await node.run()
        while is_alive(pid):
            await asyncio.sleep(0.01)
        assert (await node.run())[1] == 0

    on_node(scenario)


def test_a_workers_process_group_dies_with_its_supervisor_when_nobody_else_acts(on_node):
    async def scenario(node):
        await node.run()
        worker = psutil.Process((await node.start("sleep 600 & wait")).pid)
        wait_until(worker.children)
        group = [worker, *worker.children()]
        supervisor, server = worker.parents()[:2]
        server.suspend()
        try:
            supervisor.kill()
            wait_until(lambda: all(map(is_gone, group)))  # this holds up the agent too
        finally:
            server.resume()

    on_node(scenario)


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True
