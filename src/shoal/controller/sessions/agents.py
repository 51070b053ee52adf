"""The controller's side of its connections to node agents."""

import asyncio
import itertools
from collections.abc import Callable

from msgspec.structs import replace

from shoal.controller.sessions import owners
from shoal.controller.sessions.launch import ApiForJobs, launch_message
from shoal.controller.sessions.node_tracker import NodeTracker, TrackedNode
from shoal.controller.storage.committer import Committer
from shoal.errors import Unavailable
from shoal.lifecycle import (
    AdoptWorker,
    Effects,
    Job,
    SignalWorker,
    StartWorker,
    StopWorker,
    WarnWorker,
)
from shoal.protocol import handshake, messages
from shoal.protocol.api import Output, split_output
from shoal.protocol.framing import expect
from shoal.protocol.streams import MessageStream
from shoal.records.batch import CANCELLED, REQUEUED
from shoal.records.job_files import FileInfo, FileRequest
from shoal.records.jobs import Exit
from shoal.util import clock

MISSED_HEARTBEATS = 8

_Reply = tuple[messages.Message, bytes]
_PendingReads = dict[int, asyncio.Future[_Reply | None]]
_TOO_OLD = "the agent of node {} is of an earlier release. Restart the cluster once it is idle"


class AgentSessions:
    """The connections to node agents, which start and stop the workers on each node.

    It sends them commands, receives their reports and logs, and detects missed heartbeats.
    """

    def __init__(self, committer: Committer, node_tracker: NodeTracker, secret: str) -> None:
        self.last_job_seen = 0
        self.api: ApiForJobs | None = None
        self.nodes_are_local = False
        self._committer = committer
        self._cluster = committer.cluster
        self._node_tracker = node_tracker
        self._secret = secret
        self._requests = itertools.count()
        self._reads: dict[MessageStream, _PendingReads] = {}
        # Signals that fell due before a node's agent had connected to this controller.
        self._late_signals: dict[str, list[messages.Signal]] = {}
        committer.listeners.append(self._send_commands)

    async def serve(self, name: str, agent: MessageStream) -> None:
        """Handle the messages of node `name`'s agent, until it disconnects or is replaced."""
        async with asyncio.timeout(handshake.TIMEOUT):
            inventory = expect((await agent.receive())[0], messages.Inventory)
        reports = await self._ask_after_given_up(name, agent)
        if (node := self._node_tracker.nodes.get(name)) is None:
            agent.send(messages.Refused(f"the cluster has no node named {name!r}"))
            return
        if node.is_dismissing:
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
            for signal in self._late_signals.pop(name, ()):
                if node.takes_signals:
                    agent.send(signal)
            while True:
                message, payload = await agent.receive()
                if node.agent is not agent:
                    return
                node.missed_heartbeats = 0
                if isinstance(message, messages.Heartbeat) and (message.workers or message.gpus):
                    self._record_use(node, message)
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
                if node.missed_heartbeats > MISSED_HEARTBEATS and not (node.lost or node.is_idle):
                    silence = MISSED_HEARTBEATS * messages.HEARTBEAT_INTERVAL
                    self._mark_lost(node, f"nothing was heard from it for {silence:g}s")

    async def read_logs(self, name: str, positions: list[messages.LogPosition]) -> list[Output]:
        """Read workers' logs from node `name`, starting at the given positions."""
        reply, data = await self._read(name, "logs", lambda _, n: messages.ReadLogs(n, positions))
        return split_output(expect(reply, messages.LogData).extents, data)

    async def read_file(self, name: str, job: str, asked: FileRequest) -> tuple[FileInfo, bytes]:
        """Read a part of a file or folder of a shipped job from node `name`."""

        def request(node: TrackedNode, number: int) -> messages.Message:
            if not node.handles_files:
                raise Unavailable(f"nothing was fetched: {_TOO_OLD.format(name)}.")
            return messages.ReadFile(number, job, asked)

        reply, data = await self._read(name, "files", request)
        return expect(reply, messages.FileData).info, data

    async def _read(
        self, name: str, what: str, request: Callable[[TrackedNode, int], messages.Message]
    ) -> _Reply:
        """Send node `name` a numbered request, and return its reply.

        Waits if the node's agent has yet to connect. Raises Unavailable if the node is lost.
        """
        while (node := self._node_tracker.nodes.get(name)) and not node.lost:
            node.was_read = True
            await node.settled.wait()
            if node.agent is None:
                break
            number = next(self._requests)
            message = request(node, number)
            answer = self._reads[node.agent][number] = asyncio.Future[_Reply | None]()
            node.agent.send(message)
            if (reply := await answer) is not None:
                return reply
        raise Unavailable(f"node {name} is lost, and its {what} with it until it returns")

    async def require_account(self, user: str) -> None:
        """Raise JobRejected if jobs run under their owners' accounts, and none of `user` could."""
        if self._runs_as_user:
            await owners.require_account(user, nodes_are_local=self.nodes_are_local)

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

    @property
    def _runs_as_user(self) -> bool:
        return self._cluster.scheduler.policy.run_as_user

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
            case messages.LogData(request) | messages.FileData(request):
                answer = reads.pop(request, None)
                if answer is not None and not answer.done():
                    answer.set_result((message, payload))

    def _record_use(self, node: TrackedNode, measured: messages.Heartbeat) -> None:
        node.measured = measured
        if self._cluster.measurements.record(clock.now(), measured.workers):
            self._committer.changed(is_urgent=False)

    def _mark_lost(self, node: TrackedNode, why: str) -> None:
        if node.agent is not None:
            node.agent.abort()
        self._late_signals.pop(node.spec.name, None)
        self._node_tracker.mark_lost(node, why)

    def _too_new_for(self, node: TrackedNode, job_id: str) -> str | None:
        """Return what a job needs that the node's agent, of an earlier release, would ignore."""
        if (job := self._cluster.jobs.get(job_id)) is None:
            return None
        if self._runs_as_user and not node.changes_user:
            return "run_as_user"
        if job.spec.has_token and not node.takes_tasks:
            return "a batch job or a script"
        return "--output" if job.spec.output is not None and not node.handles_files else None

    def _send_commands(self, effects: Effects) -> None:
        """Send a commit's commands to the agents.

        A command for a disconnected agent is issued again when that agent reconnects.
        """
        now = clock.now()
        for action in effects.actions:
            node = self._node_tracker.nodes.get(action.node)
            if node is None or node.agent is None:
                if isinstance(action, SignalWorker):
                    self._late_signals.setdefault(action.node, []).append(_signal(action))
                continue
            match action:
                case StartWorker(_, worker) if needed := self._too_new_for(node, worker.job):
                    reason = f"could not start: for {needed}, {_TOO_OLD.format(action.node)}"
                    refusal = Exit(never_started=True, reason=reason)
                    self._handle_message(messages.WorkerReport(worker, exit=refusal), b"", {})
                case StartWorker(_, worker) if found := self._cluster.find(worker):
                    specs = self._node_tracker.specs
                    launch = launch_message(*found, specs, self._secret, self.api)
                    user = found[0].request.user if self._runs_as_user else ""
                    node.agent.send(replace(launch, user=user))
                case AdoptWorker(_, worker):
                    node.agent.send(messages.Adopt(worker))
                case StopWorker(_, worker, term_at, kill_at, notice):
                    found = self._cluster.find(worker)
                    why = _why_stopped(found[0]) if found else ""
                    stop = messages.Stop(worker, term_at - now, kill_at - now, notice, why)
                    node.agent.send(stop)
                case WarnWorker(_, worker, text):
                    node.agent.send(messages.Note(worker, text))
                case SignalWorker() if node.takes_signals:
                    node.agent.send(_signal(action))


def _why_stopped(job: Job) -> str:
    if not job.spec.is_batch or job.teardown is None:
        return ""
    return job.cause or (CANCELLED if job.is_ending else REQUEUED)


def _signal(action: SignalWorker) -> messages.Signal:
    return messages.Signal(action.worker, action.number, action.target)
