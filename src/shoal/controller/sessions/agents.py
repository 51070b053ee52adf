"""The controller's side of the conversation with node agents."""

import asyncio
import itertools
import time

from shoal.controller.sessions.launch import launch_message
from shoal.controller.sessions.node_tracker import NodeTracker, TrackedNode
from shoal.controller.storage.committer import Committer
from shoal.errors import Unavailable
from shoal.lifecycle import AdoptWorker, Effects, StartWorker, StopWorker
from shoal.protocol import messages
from shoal.protocol.api import Output, split_output
from shoal.protocol.framing import expect
from shoal.protocol.streams import MessageStream

MISSED_HEARTBEATS = 8

_Reads = dict[int, asyncio.Future[list[Output] | None]]


class AgentSessions:
    def __init__(self, committer: Committer, node_tracker: NodeTracker, secret: str) -> None:
        self.last_job_seen = 0
        self._committer = committer
        self._cluster = committer.cluster
        self._node_tracker = node_tracker
        self._secret = secret
        self._requests = itertools.count()
        self._reads: dict[MessageStream, _Reads] = {}
        committer.listeners.append(self._act)

    async def serve(self, name: str, agent: MessageStream) -> None:
        inventory = expect((await agent.receive())[0], messages.Inventory)
        if (node := self._node_tracker.nodes.get(name)) is None:
            agent.send(messages.Refused(f"the cluster has no node named {name!r}"))
            return
        if node.agent is not None:
            node.agent.abort()
        self.last_job_seen = max(self.last_job_seen, inventory.last_job)
        self._node_tracker.connected(node, agent, inventory)
        reads = self._reads[agent] = {}
        try:
            self._tell_of_deletions([agent])
            while True:
                message, payload = await agent.receive()
                if node.agent is not agent:
                    return
                node.silent_beats = 0
                self._hear(message, payload, reads)
        finally:
            if node.agent is agent:
                self._lose(node, "its agent died or hung up")
            for answer in self._reads.pop(agent).values():
                if not answer.done():
                    answer.set_result(None)

    async def listen_for_silence(self) -> None:
        # Beats are counted, not timed, so that a controller which was itself paused loses nobody.
        while True:
            await asyncio.sleep(messages.HEARTBEAT_INTERVAL)
            for node in self._node_tracker.nodes.values():
                node.silent_beats += 1
                if node.silent_beats > MISSED_HEARTBEATS and not node.lost:
                    silence = MISSED_HEARTBEATS * messages.HEARTBEAT_INTERVAL
                    self._lose(node, f"nothing was heard from it for {silence:g}s")

    async def read_logs(self, name: str, positions: list[messages.LogPosition]) -> list[Output]:
        """Waits for an agent that is awaited. Raises Unavailable if its node is lost."""
        while (node := self._node_tracker.nodes.get(name)) and not node.lost:
            await node.settled.wait()
            if node.agent is None:
                break
            request = next(self._requests)
            answer = self._reads[node.agent][request] = asyncio.Future[list[Output] | None]()
            node.agent.send(messages.ReadLogs(request, positions))
            if (outputs := await answer) is not None:
                return outputs
        raise Unavailable(f"node {name} is lost, and its logs with it until it returns")

    def forget_deleted_jobs(self) -> None:
        self._tell_of_deletions(
            [node.agent for node in self._node_tracker.nodes.values() if node.agent]
        )

    def close(self) -> None:
        for node in self._node_tracker.nodes.values():
            if agent := node.agent:
                node.agent = None
                agent.send(messages.ExitWhenIdle())
                agent.close()

    def _tell_of_deletions(self, agents: list[MessageStream]) -> None:
        store = self._committer.store
        if last := store.last_deleted():
            order = messages.DeleteJobFiles(last, store.job_numbers(last))
            for agent in agents:
                agent.send(order)

    def _hear(self, message: messages.Message, payload: bytes, reads: _Reads) -> None:
        match message:
            case messages.WorkerReport(worker, pid, port, ending):
                self._cluster.worker_reported(time.time(), worker, pid, port, ending)
                self._committer.changed()
            case messages.LogData(request, extents):
                answer = reads.pop(request, None)
                if answer is not None and not answer.done():
                    answer.set_result(split_output(extents, payload))

    def _lose(self, node: TrackedNode, why: str) -> None:
        if node.agent is not None:
            node.agent.abort()
        self._node_tracker.lose(node, why)

    def _act(self, effects: Effects) -> None:
        """An order for an absent agent is dropped: `node_connected` gives it again."""
        now = time.time()
        for action in effects.actions:
            node = self._node_tracker.nodes.get(action.node)
            if node is None or node.agent is None:
                continue
            match action:
                case StartWorker(_, worker) if found := self._cluster.find(worker):
                    node.agent.send(launch_message(*found, self._node_tracker.specs, self._secret))
                case AdoptWorker(_, worker):
                    node.agent.send(messages.Adopt(worker))
                case StopWorker(_, worker, term_at, kill_at):
                    node.agent.send(messages.Stop(worker, term_at - now, kill_at - now))
