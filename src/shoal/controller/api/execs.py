"""The controller's part in an exec: its start on a node, and the relay."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from shoal.controller.api.access import Caller
from shoal.controller.api.interactive import CLIENT_LEFT, InteractiveJobs
from shoal.controller.api.links import (
    ClientLink,
    JobEntrance,
    answer,
    send_heartbeats,
    until_one_ends,
)
from shoal.controller.sessions.node_tracker import NodeTracker
from shoal.controller.storage.committer import Committer
from shoal.errors import InvalidArgument, NotFound, Unavailable
from shoal.lifecycle import Job, Worker
from shoal.protocol import messages
from shoal.protocol.execs import (
    HEARTBEAT_INTERVAL,
    MAX_EXECS,
    MAX_EXECS_PER_WORKER,
    SILENCE_TIMEOUT,
)
from shoal.protocol.framing import expect
from shoal.protocol.messages import ExecRequest
from shoal.protocol.streams import MessageStream
from shoal.records.jobs import Exit, JobSpec, WorkerId, WorkerState
from shoal.util import clock

_ATTACH_TIMEOUT = 30.0
_POLL_INTERVAL = 0.02
_FROM_CLIENT = (messages.ExecInput, messages.ExecConsumed, messages.ExecResize, messages.ExecSignal)
_KILLED = Exit(signal=9, reason="was ended with its worker")


class ExecService:
    """Runs clients' commands inside their running jobs."""

    def __init__(
        self,
        committer: Committer,
        node_tracker: NodeTracker,
        entrance: JobEntrance,
        interactive: InteractiveJobs,
    ) -> None:
        self._committer, self._node_tracker = committer, node_tracker
        self._entrance, self._interactive = entrance, interactive
        self._cluster = committer.cluster
        self._clients = 0
        self._per_worker = Counter[WorkerId]()
        # By key, each exec that waits for its node, and the event of its end.
        self._awaited: dict[
            tuple[WorkerId, str], tuple[asyncio.Future[MessageStream], asyncio.Event]
        ] = {}

    async def serve(self, caller: Caller, job_id: str, client: ClientLink) -> None:
        """Serve one client, from its request until it leaves or falls silent."""
        self._clients += 1
        try:
            with suppress(OSError):
                async with asyncio.timeout(SILENCE_TIMEOUT):
                    request = expect((await client.receive())[0], ExecRequest)
                node = asyncio.Future[MessageStream]()
                await until_one_ends(
                    _forward_input(client, node, lambda: self._note_input(job_id)),
                    send_heartbeats(client),
                    answer(client, self._run(caller, job_id, request, client, node)),
                )
        finally:
            self._clients -= 1

    async def attach(self, worker: WorkerId, key: str, stream: MessageStream) -> None:
        """Hand a node's new connection to the exec that waits for it, and wait for its end."""
        if found := self._awaited.pop((worker, key), None):
            found[0].set_result(stream)
            await found[1].wait()

    async def _run(
        self,
        caller: Caller,
        job_id: str,
        request: ExecRequest,
        client: ClientLink,
        node: asyncio.Future[MessageStream],
    ) -> messages.ExecEnded:
        job, reason = await self._entrance.own_job(caller, job_id), CLIENT_LEFT
        async with AsyncExitStack() as cleanup:
            if request.holds_job:
                self._interactive.hold(job, client)
                cleanup.callback(lambda: self._interactive.release(job.id, reason))
            # A command and its variables have the same limits as a job's.
            JobSpec(command=request.command, environment=request.environment)
            if self._clients > MAX_EXECS:
                raise Unavailable(f"{MAX_EXECS} execs and shells are open. Wait until some end.")
            worker = await self._running_worker(caller, job, request, client)
            worker_id = job.id_of(worker)
            stream = await cleanup.enter_async_context(self._connected(worker_id, worker.node))
            stream.send(request)
            node.set_result(stream)
            ending = await until_one_ends(
                _forward_output(stream, client), self._watch(job, worker_id, client, request)
            )
            if ending is None:
                reason = f"cancelled, since its shell {_KILLED}"
                return messages.ExecEnded(await self._ending_with(job, worker_id))
            if request.holds_job:
                self._interactive.finish(worker_id, ending)
            return messages.ExecEnded(ending)

    async def _running_worker(
        self, caller: Caller, job: Job, request: ExecRequest, client: ClientLink
    ) -> Worker:
        """Return the worker to run in, once it has started. A shell also waits in the queue."""
        while True:
            await self._entrance.await_start(caller, job, client, may_queue=request.holds_job)
            live = {slot: each for slot, each in job.holding.items() if each.is_live}
            slot = min(live, default=0) if request.worker is None else request.worker
            if (worker := live.get(slot)) and worker.state is WorkerState.RUNNING:
                return worker
            if worker is None and not request.holds_job:
                raise NotFound(
                    f"job {job.id} has no running worker {slot}. See `shoal status {job.id}`."
                )
            await self._entrance.change_of(job.id)

    @asynccontextmanager
    async def _connected(self, worker: WorkerId, name: str) -> AsyncIterator[MessageStream]:
        """Record an exec, have the node start its end of it, and yield the connection to that."""
        if self._per_worker[worker] >= MAX_EXECS_PER_WORKER:
            raise Unavailable(
                f"worker {worker.slot} has {MAX_EXECS_PER_WORKER} execs open. Wait until some end."
            )
        key, arrival, over = secrets.token_hex(16), asyncio.Future[MessageStream](), asyncio.Event()
        self._per_worker[worker] += 1
        self._awaited[worker, key] = arrival, over
        try:
            self._agent_of(name)
            await self._committer.require_writable()
            self._cluster.record_exec(clock.now(), worker)
            await self._committer.committed()
            self._agent_of(name).send(messages.StartExec(worker, key))
            deadline = time.monotonic() + _ATTACH_TIMEOUT
            while not arrival.done():
                if not self._cluster.find(worker):
                    raise InvalidArgument(f"worker {worker.slot} ended before the command began.")
                if time.monotonic() > deadline:
                    raise Unavailable(
                        f"node {name} did not start the command. Look in its agent's log."
                    )
                await asyncio.wait([arrival], timeout=_POLL_INTERVAL)
            yield arrival.result()
        finally:
            over.set()
            self._awaited.pop((worker, key), None)
            self._per_worker -= Counter([worker])

    def _agent_of(self, name: str) -> MessageStream:
        node = self._node_tracker.nodes.get(name)
        if node is None or node.agent is None:
            raise Unavailable(f"nothing was run: node {name} is not connected. Try again soon.")
        if not node.takes_execs:
            raise Unavailable(
                f"nothing was run: the agent of node {name} is of an earlier release. "
                "Restart the cluster once the node is idle."
            )
        return node.agent

    def _note_input(self, job_id: str) -> None:
        if job := self._cluster.jobs.get(job_id):
            job.activity.clear()  # someone is at work in it, so it is not idle

    async def _watch(
        self, job: Job, worker: WorkerId, client: ClientLink, request: ExecRequest
    ) -> None:
        """Return a while after a worker has ended, since a lost node closes no connection.

        Meanwhile, a terminal is shown the warning that the job is idle.
        """
        shown = job.idle_warning
        while self._cluster.find(worker):
            if request.terminal and job.idle_warning and job.idle_warning is not shown:
                shown = job.idle_warning
                client.send(messages.ExecOutput(False), f"\r\n[shoal: {shown.text}]\r\n".encode())
            await self._entrance.change_of(worker.job)
        await asyncio.sleep(HEARTBEAT_INTERVAL)

    async def _ending_with(self, job: Job, worker: WorkerId) -> Exit:
        """Return the exit of a command whose node hung up, with the cause if it is known soon."""
        record = job.workers[worker.slot]
        stopping = record.stopping
        with suppress(TimeoutError):
            async with asyncio.timeout(HEARTBEAT_INTERVAL):
                while self._cluster.find(worker):
                    await self._entrance.change_of(job.id)
        if self._cluster.find(worker):
            return Exit(signal=_KILLED.signal, reason="was ended, since its node hung up")
        cause = stopping.reason if stopping else job.reason
        return Exit(signal=_KILLED.signal, reason=_KILLED.reason + (cause and f": {cause}"))


async def _forward_input(
    client: ClientLink, node: asyncio.Future[MessageStream], on_input: Callable[[], None]
) -> None:
    """Pass a client's messages to the node. Raises OSError when the client is gone or silent."""
    while True:
        async with asyncio.timeout(SILENCE_TIMEOUT):
            message, payload = await client.receive()
        if isinstance(message, _FROM_CLIENT) and node.done():
            if isinstance(message, messages.ExecInput):
                on_input()
            node.result().send(message, payload)
            with suppress(OSError):  # `_forward_output` reports the loss of the node
                await node.result().drain()


async def _forward_output(node: MessageStream, client: ClientLink) -> Exit | None:
    """Pass a node's messages to the client, and return the exit, or None if the node hangs up."""
    while True:
        try:
            message, payload = await node.receive()
        except OSError:
            return None
        if isinstance(message, messages.ExecEnded):
            return message.exit
        client.send(message, payload)
        await client.drain()
