"""The controller's part in an exec: who gets in, the relay, and the end of a shell's job."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any, Protocol

from shoal.controller.api.access import Caller
from shoal.controller.api.jobs import JobService
from shoal.controller.sessions.node_tracker import NodeTracker
from shoal.controller.storage.committer import Committer
from shoal.errors import Forbidden, InvalidArgument, NotFound, ShoalError, Unavailable
from shoal.lifecycle import Effects, Job, Worker
from shoal.protocol import messages
from shoal.protocol.api import STATUS_CODES
from shoal.protocol.execs import (
    HEARTBEAT_INTERVAL,
    MAX_EXECS,
    MAX_EXECS_PER_WORKER,
    SILENCE_TIMEOUT,
)
from shoal.protocol.framing import expect
from shoal.protocol.messages import ExecRequest, Message
from shoal.protocol.streams import MessageStream
from shoal.records.jobs import Exit, JobSpec, JobState, WorkerId, WorkerState
from shoal.util import clock

_ATTACH_TIMEOUT = 30.0
_POLL_INTERVAL = 0.02
_EXPLAIN_AFTER = 1.0
_SHELL_GRACE = 1.0
_FROM_CLIENT = (messages.ExecInput, messages.ExecConsumed, messages.ExecResize, messages.ExecSignal)
_CLIENT_LEFT = "cancelled, since its shell's client went away"
_KILLED = Exit(signal=9, reason="was ended with its worker")


class ClientLink(Protocol):
    """The controller's connection to an exec's client. It raises OSError once it is lost."""

    def send(self, message: Message, payload: bytes = b"") -> None: ...

    async def drain(self) -> None: ...

    async def receive(self) -> tuple[Message, bytes]: ...


class ExecService:
    """Runs clients' commands inside their running jobs.

    An interactive job, which `shoal shell` submits, lasts only while an exec holds it.
    """

    def __init__(self, committer: Committer, node_tracker: NodeTracker, jobs: JobService) -> None:
        self._committer, self._node_tracker, self._jobs = committer, node_tracker, jobs
        self._cluster = committer.cluster
        self._loop = asyncio.get_running_loop()
        self._clients = 0
        self._per_worker = Counter[WorkerId]()
        self._held: set[str] = set()
        self._changes: dict[asyncio.Event, str] = {}
        # By key, each exec that waits for its node, and the event of its end.
        self._awaited: dict[
            tuple[WorkerId, str], tuple[asyncio.Future[MessageStream], asyncio.Event]
        ] = {}
        committer.listeners.append(self._on_commit)
        for job in self._cluster.jobs.values():
            if job.spec.is_interactive:
                reason = "cancelled, since its shell was lost when the controller stopped"
                self._loop.call_later(_SHELL_GRACE, self._end_unless_held, job.id, reason)

    async def serve(self, caller: Caller, job_id: str, client: ClientLink) -> None:
        """Serve one client, from its request until it leaves or falls silent."""
        self._clients += 1
        try:
            with suppress(OSError):
                async with asyncio.timeout(SILENCE_TIMEOUT):
                    request = expect((await client.receive())[0], ExecRequest)
                node = asyncio.Future[MessageStream]()
                await _until_one_ends(
                    _forward_input(client, node),
                    _send_heartbeats(client),
                    self._answer(caller, job_id, request, client, node),
                )
        finally:
            self._clients -= 1

    async def attach(self, worker: WorkerId, key: str, stream: MessageStream) -> None:
        """Hand a node's new connection to the exec that waits for it, and wait for its end."""
        if found := self._awaited.pop((worker, key), None):
            found[0].set_result(stream)
            await found[1].wait()

    async def _answer(
        self,
        caller: Caller,
        job_id: str,
        request: ExecRequest,
        client: ClientLink,
        node: asyncio.Future[MessageStream],
    ) -> None:
        last: Message
        try:
            last = messages.ExecEnded(await self._run(caller, job_id, request, client, node))
        except ShoalError as error:
            last = messages.ExecRefused(STATUS_CODES.get(type(error), 500), str(error))
        client.send(last)
        await client.drain()
        # The client hangs up first, since a reset connection could lose it the last messages.
        await asyncio.sleep(SILENCE_TIMEOUT)

    async def _run(
        self,
        caller: Caller,
        job_id: str,
        request: ExecRequest,
        client: ClientLink,
        node: asyncio.Future[MessageStream],
    ) -> Exit:
        status = await self._jobs.status(caller, job_id)
        if caller.name != status.user:
            raise Forbidden(f"job {job_id} is {status.user}'s, and only they may run in it.")
        if (job := self._cluster.jobs.get(status.id)) is None:
            raise InvalidArgument(f"job {job_id} is {status.state}, and takes no command.")
        if job.array is not None:
            raise InvalidArgument(f"job {job_id} is an array. Name one element, as {job_id}_INDEX.")
        reason = _CLIENT_LEFT
        async with AsyncExitStack() as cleanup:
            if request.holds_job:
                if not job.spec.is_interactive or job.id in self._held:
                    raise InvalidArgument(f"job {job.id} is not waiting for a shell.")
                self._held.add(job.id)
                cleanup.callback(lambda: self._end_unless_held(job.id, reason))
                cleanup.callback(self._held.discard, job.id)
            # A command and its variables have the same limits as a job's.
            JobSpec(command=request.command, environment=request.environment)
            if self._clients > MAX_EXECS:
                raise Unavailable(f"{MAX_EXECS} execs and shells are open. Wait until some end.")
            worker = await self._running_worker(caller, job, request, client)
            worker_id = job.id_of(worker)
            stream = await cleanup.enter_async_context(self._connected(worker_id, worker.node))
            stream.send(request)
            node.set_result(stream)
            ending = await _until_one_ends(_forward_output(stream, client), self._gone(worker_id))
            if ending is None:
                reason = f"cancelled, since its shell {_KILLED}"
                return await self._ending_with(job, worker_id)
            if request.holds_job:
                self._cluster.shell_exited(clock.now(), worker_id, ending, _SHELL_GRACE)
                self._committer.changed()
            return ending

    async def _running_worker(
        self, caller: Caller, job: Job, request: ExecRequest, client: ClientLink
    ) -> Worker:
        """Return the worker to run in, once it has started. A shell also waits in the queue."""
        explain_at, explained = time.monotonic() + _EXPLAIN_AFTER, ""
        while True:
            if job.state.is_final or (job.state is JobState.QUEUED and not request.holds_job):
                why = f" ({job.reason})" if job.state.is_final and job.reason else ""
                raise InvalidArgument(f"job {job.id} is {job.state}{why}, and takes no command.")
            live = {slot: each for slot, each in job.holding.items() if each.is_live}
            slot = min(live, default=0) if request.worker is None else request.worker
            if (worker := live.get(slot)) and worker.state is WorkerState.RUNNING:
                return worker
            if worker is None and not request.holds_job:
                raise NotFound(
                    f"job {job.id} has no running worker {slot}. See `shoal status {job.id}`."
                )
            if job.state is JobState.QUEUED and time.monotonic() >= explain_at:
                explain_at = time.monotonic() + HEARTBEAT_INTERVAL
                if (found := self._jobs.why(caller, job.id)).reason != explained:
                    explained = found.reason
                    client.send(messages.ExecWaiting(f"job {job.id} is queued: {found.message}"))
                    await client.drain()
            await self._change_of(job.id)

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

    async def _gone(self, worker: WorkerId) -> None:
        """Return a while after a worker has ended. A lost node closes no connection."""
        while self._cluster.find(worker):
            await self._change_of(worker.job)
        await asyncio.sleep(HEARTBEAT_INTERVAL)

    async def _ending_with(self, job: Job, worker: WorkerId) -> Exit:
        """Return the exit of a command whose node hung up, with the cause if it is known soon."""
        record = job.workers[worker.slot]
        stopping = record.stopping
        with suppress(TimeoutError):
            async with asyncio.timeout(HEARTBEAT_INTERVAL):
                while self._cluster.find(worker):
                    await self._change_of(job.id)
        if self._cluster.find(worker):
            return Exit(signal=_KILLED.signal, reason="was ended, since its node hung up")
        cause = stopping.reason if stopping else job.reason
        return Exit(signal=_KILLED.signal, reason=_KILLED.reason + (cause and f": {cause}"))

    async def _change_of(self, job_id: str) -> None:
        """Wait until a change to a job is committed, or for a second."""
        changed = asyncio.Event()
        self._changes[changed] = job_id
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_EXPLAIN_AFTER):
                    await changed.wait()
        finally:
            del self._changes[changed]

    def _on_commit(self, effects: Effects) -> None:
        for changed, job_id in self._changes.items():
            if job_id in effects.jobs:
                changed.set()
        for event in effects.events:
            if event.seq == 1 and (job := effects.jobs.get(event.job)) and job.spec.is_interactive:
                self._loop.call_later(SILENCE_TIMEOUT, self._end_unless_held, job.id, _CLIENT_LEFT)

    def _end_unless_held(self, job_id: str, reason: str) -> None:
        job = self._cluster.jobs.get(job_id)
        if job is not None and not job.is_ending and job_id not in self._held:
            self._cluster.cancel(clock.now(), job_id, reason, _SHELL_GRACE)
            self._committer.changed()


async def _forward_input(client: ClientLink, node: asyncio.Future[MessageStream]) -> None:
    """Pass a client's messages to the node. Raises OSError when the client is gone or silent."""
    while True:
        async with asyncio.timeout(SILENCE_TIMEOUT):
            message, payload = await client.receive()
        if isinstance(message, _FROM_CLIENT) and node.done():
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


async def _send_heartbeats(client: ClientLink) -> None:
    while True:
        await asyncio.sleep(HEARTBEAT_INTERVAL)
        client.send(messages.Heartbeat())
        await client.drain()


async def _until_one_ends(*coroutines: Coroutine[Any, Any, Exit | None]) -> Exit | None:
    """Run coroutines together, and return or raise as the first to end does."""
    tasks = [asyncio.create_task(each) for each in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
