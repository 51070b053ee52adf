"""The controller's side of its connections to node agents."""

import asyncio
import itertools

from shoal.controller.sessions.launch import launch_message
from shoal.controller.sessions.node_tracker import NodeTracker, TrackedNode
from shoal.controller.storage.committer import Committer
from shoal.errors import Unavailable
from shoal.lifecycle import AdoptWorker, Effects, SignalWorker, StartWorker, StopWorker
from shoal.protocol import handshake, messages
from shoal.protocol.api import Output, split_output
from shoal.protocol.framing import expect
from shoal.protocol.streams import MessageStream
from shoal.util import clock

MISSED_HEARTBEATS = 8

_PendingReads = dict[int, asyncio.Future[list[Output] | None]]


class AgentSessions:
    """The connections to node agents, which start and stop the workers on each node.

    It sends them commands, receives their reports and logs, and detects missed heartbeats.
    """

    def __init__(self, committer: Committer, node_tracker: NodeTracker, secret: str) -> None:
        self.last_job_seen = 0
        self._committer = committer
        self._cluster = committer.cluster
        self._node_tracker = node_tracker
        self._secret = secret
        self._requests = itertools.count()
        self._reads: dict[MessageStream, _PendingReads] = {}
        committer.listeners.append(self._send_commands)

    async def serve(self, name: str, agent: MessageStream) -> None:
        """Handle the messages of node `name`'s agent, until it disconnects or is replaced."""
        async with asyncio.timeout(handshake.TIMEOUT):
            inventory = expect((await agent.receive())[0], messages.Inventory)
        reports = await self._ask_after_given_up(name, agent)
        if (node := self._node_tracker.nodes.get(name)) is None:
            agent.send(messages.Refused(f"the cluster has no node named {name!r}"))
            return
        if node.agent is not None:
            node.agent.abort()
        self.last_job_seen = max(self.last_job_seen, inventory.last_job)
        self._node_tracker.connected(node, agent, inventory)
        reads = self._reads[agent] = {}
        try:
            for report in reports:
                self._handle_message(report, b"", reads)
            self._send_deletions([agent])
            while True:
                message, payload = await agent.receive()
                if node.agent is not agent:
                    return
                node.missed_heartbeats = 0
                self._handle_message(message, payload, reads)
        finally:
            if node.agent is agent:
                self._mark_lost(node, "its agent died or disconnected")
            for answer in self._reads.pop(agent).values():
                if not answer.done():
                    answer.set_result(None)

    async def monitor_heartbeats(self) -> None:
        """Mark nodes as lost when they miss too many heartbeats. Runs until cancelled."""
        # Intervals are counted, not timed, so a controller that was itself paused loses no node.
        while True:
            await asyncio.sleep(messages.HEARTBEAT_INTERVAL)
            for node in self._node_tracker.nodes.values():
                node.missed_heartbeats += 1
                if node.missed_heartbeats > MISSED_HEARTBEATS and not node.lost:
                    silence = MISSED_HEARTBEATS * messages.HEARTBEAT_INTERVAL
                    self._mark_lost(node, f"nothing was heard from it for {silence:g}s")

    async def read_logs(self, name: str, positions: list[messages.LogPosition]) -> list[Output]:
        """Read workers' logs from node `name`, starting at the given positions.

        Waits if the node's agent has yet to connect. Raises Unavailable if the node is lost.
        """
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

    def require_signals(self, name: str) -> None:
        """Raise Unavailable unless the agent of node `name` can be sent a signal for a worker."""
        node = self._node_tracker.nodes.get(name)
        if node is None or node.agent is None:
            raise Unavailable(f"no signal was sent: node {name} is not connected. Try again soon.")
        if not node.takes_signals:
            raise Unavailable(
                f"no signal was sent: the agent of node {name} is of an earlier release. "
                "Restart the cluster once the node is idle."
            )

    def broadcast_deletions(self) -> None:
        """Tell every connected agent to remove the files of jobs that have been deleted."""
        self._send_deletions(
            [node.agent for node in self._node_tracker.nodes.values() if node.agent]
        )

    def close(self) -> None:
        """Disconnect from the agents, telling each to exit once it has no workers."""
        for node in self._node_tracker.nodes.values():
            if agent := node.agent:
                node.agent = None
                agent.send(messages.ExitWhenIdle())
                agent.close()

    async def _ask_after_given_up(
        self, name: str, agent: MessageStream
    ) -> list[messages.WorkerReport]:
        """Return the reports of a returning node, up to those on the workers lost with it.

        They are needed before the node takes work, or it would be given what it has finished.
        """
        unanswered = set(self._cluster.given_up_on(name))
        for worker in unanswered:
            agent.send(messages.Adopt(worker))
        reports = []
        while unanswered:
            async with asyncio.timeout(handshake.TIMEOUT):
                message, _ = await agent.receive()
            if isinstance(message, messages.WorkerReport):
                unanswered.discard(message.worker)
                reports.append(message)
        return reports

    def _send_deletions(self, agents: list[MessageStream]) -> None:
        store = self._committer.store
        if last := store.last_deleted():
            command = messages.DeleteJobFiles(last, store.job_numbers(last))
            for agent in agents:
                agent.send(command)

    def _handle_message(
        self, message: messages.Message, payload: bytes, reads: _PendingReads
    ) -> None:
        match message:
            case messages.WorkerReport(worker, pid, port, ending):
                self._cluster.worker_reported(clock.now(), worker, pid, port, ending)
                # Nothing waits for the start of a job's only worker.
                job = self._cluster.jobs.get(worker.job)
                is_alone = job is not None and job.spec.max_workers == 1
                self._committer.changed(is_urgent=ending is not None or not is_alone)
            case messages.LogData(request, extents):
                answer = reads.pop(request, None)
                if answer is not None and not answer.done():
                    answer.set_result(split_output(extents, payload))

    def _mark_lost(self, node: TrackedNode, why: str) -> None:
        if node.agent is not None:
            node.agent.abort()
        self._node_tracker.mark_lost(node, why)

    def _send_commands(self, effects: Effects) -> None:
        """Send a commit's commands to the agents.

        A command for a disconnected agent is dropped. All but a signal are issued again when that
        agent reconnects.
        """
        now = clock.now()
        for action in effects.actions:
            node = self._node_tracker.nodes.get(action.node)
            if node is None or node.agent is None:
                continue
            match action:
                case StartWorker(_, worker) if found := self._cluster.find(worker):
                    node.agent.send(launch_message(*found, self._node_tracker.specs, self._secret))
                case AdoptWorker(_, worker):
                    node.agent.send(messages.Adopt(worker))
                case StopWorker(_, worker, term_at, kill_at, notice):
                    node.agent.send(messages.Stop(worker, term_at - now, kill_at - now, notice))
                case SignalWorker(_, worker, number) if node.takes_signals:
                    node.agent.send(messages.Signal(worker, number))
