"""What execs and steps share: who gets into a job, waiting for it, and serving a client."""

import asyncio
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from shoal.controller.api.access import Caller
from shoal.controller.api.jobs import JobService
from shoal.controller.storage.committer import Committer
from shoal.errors import Forbidden, InvalidArgument, ShoalError
from shoal.lifecycle import Effects, Job
from shoal.protocol import messages
from shoal.protocol.api import STATUS_CODES
from shoal.protocol.execs import HEARTBEAT_INTERVAL, SILENCE_TIMEOUT
from shoal.protocol.messages import Message
from shoal.records.jobs import JobState

T = TypeVar("T")

_LONGEST_WAIT = 1.0


class ClientLink(Protocol):
    """The controller's connection to an exec's client. It raises OSError once it is lost."""

    def send(self, message: Message, payload: bytes = b"") -> None: ...

    async def drain(self) -> None: ...

    async def receive(self) -> tuple[Message, bytes]: ...


class JobEntrance:
    """Finds the job in which a caller wants to run something, and waits for it to change."""

    def __init__(self, committer: Committer, jobs: JobService) -> None:
        self._cluster, self._jobs = committer.cluster, jobs
        self._changes: dict[asyncio.Event, str] = {}
        committer.listeners.append(self._on_commit)

    async def own_job(self, caller: Caller, job_id: str) -> Job:
        """Return a job of the caller's that has not ended. Not even an admin enters another's."""
        status = await self._jobs.status(caller, job_id)
        if caller.name != status.user:
            raise Forbidden(f"job {job_id} is {status.user}'s, and only they may run in it.")
        if (job := self._cluster.jobs.get(status.id)) is None:
            raise InvalidArgument(f"job {job_id} is {status.state}, and takes no command.")
        if job.array is not None:
            raise InvalidArgument(f"job {job_id} is an array. Name one element, as {job_id}_INDEX.")
        return job

    async def await_start(
        self, caller: Caller, job: Job, client: ClientLink, *, may_queue: bool
    ) -> None:
        """Return once a job runs, and meanwhile tell the client why it is queued."""
        explain_at, explained = time.monotonic() + _LONGEST_WAIT, ""
        while job.state is not JobState.RUNNING:
            if job.state.is_final or not may_queue:
                why = f" ({job.reason})" if job.state.is_final and job.reason else ""
                raise InvalidArgument(f"job {job.id} is {job.state}{why}, and takes no command.")
            if time.monotonic() >= explain_at:
                explain_at = time.monotonic() + HEARTBEAT_INTERVAL
                if (found := self._jobs.why(caller, job.id)).reason != explained:
                    explained = found.reason
                    client.send(messages.ExecWaiting(f"job {job.id} is queued: {found.message}"))
                    await client.drain()
            await self.change_of(job.id)

    async def change_of(self, job_id: str) -> None:
        """Wait until a change to a job is committed or announced, or for a second."""
        changed = asyncio.Event()
        self._changes[changed] = job_id
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_WAIT):
                    await changed.wait()
        finally:
            del self._changes[changed]

    def announce_change(self, job_id: str) -> None:
        for changed, awaited in self._changes.items():
            if awaited == job_id:
                changed.set()

    def _on_commit(self, effects: Effects) -> None:
        for changed, job_id in self._changes.items():
            if job_id in effects.jobs:
                changed.set()


async def answer(client: ClientLink, work: Coroutine[Any, Any, Message]) -> None:
    """Send a client its last message: what `work` returns, or the refusal that it raises."""
    try:
        last = await work
    except ShoalError as error:
        last = messages.ExecRefused(STATUS_CODES.get(type(error), 500), str(error))
    client.send(last)
    await client.drain()
    # The client hangs up first, since a reset connection could lose it the last messages.
    await asyncio.sleep(SILENCE_TIMEOUT)


async def send_heartbeats(client: ClientLink) -> None:
    while True:
        await asyncio.sleep(HEARTBEAT_INTERVAL)
        client.send(messages.Heartbeat())
        await client.drain()


async def until_one_ends(*coroutines: Coroutine[Any, Any, T]) -> T:
    """Run coroutines together, and return or raise as the first to end does."""
    tasks = [asyncio.create_task(each) for each in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
