"""Idle agents' leaving and return, with a real agent that an engine of the test's own runs."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from support.cli import TIMEOUT

from shoal.controller.api.access import Caller
from shoal.controller.core import run_controller
from shoal.controller.sessions import idle_agents
from shoal.errors import Unavailable
from shoal.lifecycle import Cluster, Settings
from shoal.node.agent import NodeAgent
from shoal.node.files import AgentSettings, NodeFiles
from shoal.protocol.home import Home
from shoal.protocol.messages import LogPosition
from shoal.records.jobs import JobSpec, WorkerId
from shoal.records.nodes import NodeSpec
from shoal.resources import Resources
from shoal.scheduler import Policy, Scheduler
from shoal.scheduler.policy import Queue, Share

ANA = Caller("ana")
QUEUE = Queue(path="default", shares={"": Share(percent=100)})


class Engine:
    """One node, whose agent is a task. It stops only once `may_stop` is set."""

    host, allocator = "127.0.0.1", None

    def __init__(self, directory):
        self.files, self.may_stop, self.is_broken = NodeFiles(directory), asyncio.Event(), False
        self.starts = 0

    async def start(self, contact, secret, declare):
        self.files.root.mkdir()
        contact.write(self.files.contact)
        self.secret, self.declare = secret, declare
        declare([NodeSpec(name="n", resources=Resources(2000, 1 << 30))])
        self.start_agent("n")

    def start_agent(self, node):
        if not self.is_broken:
            self.starts += 1
            agent = NodeAgent(self.files, AgentSettings(node, self.secret))
            self.agent = asyncio.create_task(agent.run())

    async def stop_agent(self, node):
        await self.may_stop.wait()
        await self.stop()

    async def stop(self):
        self.agent.cancel()
        await asyncio.wait([self.agent])


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(idle_agents, "IDLE_SECONDS", 0.1)
    monkeypatch.setattr(idle_agents, "_INTERVAL", 0.02)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


@asynccontextmanager
async def idle_node(directory):
    """Yield a controller, its engine and its one node, whose agent has just been told to leave."""
    cluster = Cluster(Scheduler(Policy(root=Queue(path="", children=(QUEUE,)))), Settings())
    engine = Engine(directory / "node")
    running = run_controller(Home(directory), cluster, engine, durable=False)
    async with asyncio.timeout(TIMEOUT), running as controller:
        watcher = idle_agents.IdleAgents(controller.committer, controller.node_tracker, engine)
        task = asyncio.create_task(watcher.run())
        node = controller.node_tracker.nodes["n"]
        await until(lambda: node.is_idle)
        yield controller, engine, node
        assert task.cancel()


async def submit(controller):
    spec = JobSpec(command=("/bin/echo", "hello"), directory="/")
    return controller.committer.cluster.jobs[await controller.jobs.submit(ANA, spec)]


def test_work_placed_while_an_agent_leaves_goes_to_the_next_and_its_log_to_a_third(tmp_path):
    async def check():
        async with idle_node(tmp_path) as (controller, engine, node):
            job = await submit(controller)
            await asyncio.sleep(0.3)  # the old agent keeps dialling, and must get no work
            assert (node.agent, bool(job.holding)) == (None, True)
            assert [status.state for status in controller.node_tracker.statuses()] == ["up"]
            engine.may_stop.set()
            await until(lambda: job.state.is_final)
            assert (job.state, engine.starts) == ("succeeded", 2)
            await until(lambda: node.is_idle)
            start = LogPosition(WorkerId(job.id, 0, 0), 0)
            (output,) = await controller.agents.read_logs("n", [start])
            assert (output.data, engine.starts) == (b"hello\n", 3)

    asyncio.run(check())


@pytest.mark.parametrize("is_removed", [False, True])
def test_a_node_whose_agent_cannot_return_is_lost(tmp_path, monkeypatch, is_removed):
    monkeypatch.setattr(idle_agents, "_RETURN_SECONDS", 3600 if is_removed else 0.1)

    async def check():
        async with idle_node(tmp_path) as (controller, engine, node):
            engine.is_broken = True
            engine.may_stop.set()
            job = await submit(controller)
            await until(lambda: job.holding)
            if is_removed:
                engine.declare([])
            with pytest.raises(Unavailable, match="is lost"):
                await controller.agents.read_logs("n", [])
            await until(lambda: not job.holding)
            assert (node.lost, job.state) == (True, "queued")

    asyncio.run(check())
