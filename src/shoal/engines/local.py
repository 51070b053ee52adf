"""The local engine, whose nodes are shares of this machine, each with its own agent process."""

import asyncio
import fcntl
import logging
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from shoal.backoff import FixedBackoff
from shoal.engines import Declare
from shoal.engines.local_watchdog import kill_frozen_agents
from shoal.engines.machine import or_this_machine
from shoal.node import processes
from shoal.node.files import AgentSettings, NodeFiles
from shoal.protocol.codec import encode
from shoal.protocol.handshake import Contact, write_private
from shoal.protocol.home import Home
from shoal.records.nodes import NodeSpec

logger = logging.getLogger(__name__)

_CHECK_INTERVAL = 1.0
_EXIT_TIMEOUT = 10.0


class LocalEngine:
    """Runs one agent process on this machine for each configured node.

    Agents outlive the controller, unless `tied`: then they end with it and remove the directory
    `home`. An agent that dies is started again after `restart_delay` seconds.
    """

    def __init__(
        self, home: Home, nodes: Sequence[NodeSpec], *, tied: bool, restart_delay: float
    ) -> None:
        self.host, self.allocator = "127.0.0.1", None
        self._home = home
        self._nodes = list(nodes)
        self._tied = tied
        self._restart = FixedBackoff(restart_delay)
        self._agents: dict[str, subprocess.Popen[bytes]] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}

    async def start(self, contact: Contact, secret: str, declare: Declare) -> None:
        self._contact, self._secret, self._declare = contact, secret, declare
        # Also for nodes that are no longer wanted, whose agents may still have workers.
        for directory in self._home.nodes.glob("*/"):
            contact.write(NodeFiles(directory).contact)
        self.set_nodes(self._nodes)

    def set_nodes(self, nodes: Sequence[NodeSpec]) -> None:
        """Declare these nodes to the controller, and start an agent for each new one.

        The agent of a node that is left out exits when the controller refuses it.
        """
        nodes = or_this_machine(nodes)
        names = {node.name for node in nodes}
        self._declare(nodes)
        for name in self._tasks.keys() - names:
            self._tasks.pop(name).cancel()
        for name in sorted(names - self._tasks.keys()):
            files = NodeFiles(self._home.nodes / name)
            files.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_private(files.settings, encode(AgentSettings(name, self._secret)))
            self._contact.write(files.contact)
            self._start_agent(name, files)
            self._tasks[name] = asyncio.create_task(self._monitor_agent(name, files))

    async def stop(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        if self._tied:
            for agent in self._agents.values():
                assert agent.stdin is not None
                agent.stdin.close()
            for agent in self._agents.values():
                try:
                    await asyncio.to_thread(agent.wait, _EXIT_TIMEOUT)
                except subprocess.TimeoutExpired:
                    processes.kill_tree(agent.pid)  # its other processes may be frozen too

    async def _monitor_agent(self, name: str, files: NodeFiles) -> None:
        await asyncio.gather(self._restart_dead_agents(name, files), kill_frozen_agents(files.root))

    async def _restart_dead_agents(self, name: str, files: NodeFiles) -> None:
        while True:
            await asyncio.sleep(_CHECK_INTERVAL)
            try:
                if not self._is_alive(name, files):
                    await asyncio.sleep(self._restart.next_delay())
                    self._start_agent(name, files)
            except OSError as error:
                logger.error("cannot start the agent of node %s: %s", name, error)

    def _is_alive(self, name: str, files: NodeFiles) -> bool:
        if name in self._agents and self._agents[name].poll() is None:
            return True
        # The agent may be an earlier controller's.
        with files.lock.open("w") as lock:
            return not _try_lock(lock.fileno())

    def _start_agent(self, name: str, files: NodeFiles) -> None:
        command: list[str | Path] = [sys.executable, "-P", "-m", "shoal.node", files.root]
        with files.lock.open("w") as lock, files.agent_log.open("ab") as log:
            if _try_lock(lock.fileno()):
                self._agents[name] = subprocess.Popen(
                    [*command, "--tied", self._home.root] if self._tied else command,
                    stdin=subprocess.PIPE if self._tied else lock,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
