"""The controller's side of the conversation with node agents, and its belief about each node."""

import asyncio
import itertools
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from shoal.controller.launch import launch_message
from shoal.controller.ledger import Ledger
from shoal.errors import Unavailable
from shoal.lifecycle import AdoptWorker, Effects, StartWorker, StopWorker
from shoal.protocol import messages
from shoal.protocol.api import Output
from shoal.protocol.framing import expect
from shoal.protocol.streams import Stream
from shoal.records.nodes import NodeSpec

logger = logging.getLogger(__name__)

MISSED_HEARTBEATS = 8


@dataclass
class Node:
    """It is neither connected nor lost while its agent is awaited, as after a restart."""

    spec: NodeSpec
    agent: Stream | None = None
    pid: int | None = None
    lost: bool = False
    silent_beats: int = 0
    reads: dict[int, asyncio.Future[list[Output] | None]] = field(default_factory=dict)


class Agents:
    def __init__(self, ledger: Ledger, secret: str) -> None:
        self.nodes: dict[str, Node] = {}
        self._specs: dict[str, NodeSpec] = {}
        self._ledger = ledger
        self._cluster = ledger.cluster
        self._secret = secret
        self._requests = itertools.count()
        ledger.listeners.append(self._act)

    def declare(self, specs: Sequence[NodeSpec]) -> None:
        for spec in specs:
            node = self.nodes.setdefault(spec.name, Node(spec))
            node.spec = self._specs[spec.name] = spec
            self._cluster.set_node(spec, usable=node.agent is not None)
        self._ledger.changed()

    async def serve(self, name: str, agent: Stream) -> None:
        if (node := self.nodes.get(name)) is None:
            agent.send(messages.Refused(f"the cluster has no node named {name!r}"))
            return
        inventory = expect((await agent.receive())[0], messages.Inventory)
        self._disconnect(node)
        node.agent, node.pid, node.lost, node.silent_beats = agent, inventory.pid, False, 0
        self._cluster.set_node(node.spec, usable=True)
        self._cluster.node_connected(time.time(), name, inventory.running)
        self._ledger.changed()
        try:
            while node.agent is agent:
                message, payload = await agent.receive()
                node.silent_beats = 0
                self._hear(node, message, payload)
        finally:
            if node.agent is agent:
                self._lose(node, "its agent died or hung up")

    async def listen_for_silence(self) -> None:
        # Beats are counted, not timed, so that a controller which was itself paused loses nobody.
        while True:
            await asyncio.sleep(messages.HEARTBEAT_INTERVAL)
            for node in self.nodes.values():
                node.silent_beats += 1
                if node.silent_beats > MISSED_HEARTBEATS and not node.lost:
                    silence = MISSED_HEARTBEATS * messages.HEARTBEAT_INTERVAL
                    self._lose(node, f"nothing was heard from it for {silence:g}s")

    async def read_logs(self, name: str, positions: list[messages.LogPosition]) -> list[Output]:
        """Returns nothing while the node's agent is awaited. Raises Unavailable once it is lost."""
        node = self.nodes.get(name)
        if node is None or node.lost:
            raise Unavailable(f"node {name} is lost, and its logs with it until it returns")
        if node.agent is None:
            return []
        request = next(self._requests)
        answer = node.reads[request] = asyncio.get_running_loop().create_future()
        node.agent.send(messages.ReadLogs(request, positions))
        return await answer or []

    def close(self) -> None:
        for node in self.nodes.values():
            if agent := node.agent:
                node.agent = None
                agent.send(messages.Retire())
                agent.close()

    def _hear(self, node: Node, message: messages.Message, payload: bytes) -> None:
        match message:
            case messages.WorkerReport(worker, pid, port, ending):
                self._cluster.worker_reported(time.time(), worker, pid, port, ending)
                self._ledger.changed()
            case messages.LogData(request, extents):
                ends = itertools.accumulate(extent.length for extent in extents)
                answer = node.reads.pop(request, None)
                if answer is not None and not answer.done():
                    pairs = zip(extents, ends, strict=True)
                    answer.set_result(
                        [Output(x, payload[end - x.length : end]) for x, end in pairs]
                    )

    def _lose(self, node: Node, why: str) -> None:
        logger.warning("node %s is lost: %s", node.spec.name, why)
        self._disconnect(node)
        node.lost = True
        self._cluster.set_node(node.spec, usable=False)
        self._cluster.node_lost(time.time(), node.spec.name, why)
        self._ledger.changed()

    def _disconnect(self, node: Node) -> None:
        if node.agent is not None:
            node.agent.abort()
            node.agent = None
        for answer in node.reads.values():
            if not answer.done():
                answer.set_result(None)
        node.reads.clear()

    def _act(self, effects: Effects) -> None:
        """An order for an absent agent is dropped: `node_connected` gives it again."""
        now = time.time()
        for action in effects.actions:
            node = self.nodes.get(action.node)
            if node is None or node.agent is None:
                continue
            match action:
                case StartWorker(_, worker) if found := self._cluster.find(worker):
                    node.agent.send(launch_message(*found, self._specs, self._secret))
                case AdoptWorker(_, worker):
                    node.agent.send(messages.Adopt(worker))
                case StopWorker(_, worker, term_at, kill_at):
                    node.agent.send(messages.Stop(worker, term_at - now, kill_at - now))
