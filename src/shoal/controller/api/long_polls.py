"""Long polls: requests that wait for a job's end, or for its next events and output."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from shoal.backoff import ExponentialBackoff
from shoal.controller.api.job_lookup import JobLookup
from shoal.controller.sessions.agents import AgentSessions
from shoal.controller.storage.committer import Committer
from shoal.errors import NotFound, Unavailable
from shoal.lifecycle import Effects, Job
from shoal.protocol.api import PAGE_SIZE, News, Output
from shoal.protocol.messages import LogPosition
from shoal.records.arrays import base_id
from shoal.records.jobs import JobState, WorkerId


class LongPolls:
    """The waiting requests, each woken when its job changes. It checks no permission."""

    def __init__(self, committer: Committer, agents: AgentSessions, lookup: JobLookup) -> None:
        self._committer, self._agents, self._job = committer, agents, lookup.find
        self._watchers: dict[str, set[asyncio.Event]] = {}
        self._is_closing = False
        committer.listeners.append(self._wake_watchers)

    async def until_ended(self, job_id: str, wait: float) -> Job:
        """Return a job once it has ended, or as it is after `wait` seconds."""
        deadline = time.monotonic() + wait
        with self._watching(job_id) as changed:
            while not (job := self._job(job_id)).state.is_final and (
                left := self._seconds_left(deadline)
            ):
                changed.clear()
                await _wait(changed, left)
        return job

    async def news(self, job_id: str, after: int, logs: list[LogPosition], wait: float) -> News:
        """Return a job's new events and output, waiting up to `wait` seconds for some."""
        deadline = time.monotonic() + wait
        pause = ExponentialBackoff(initial=0.02, maximum=0.1, jitter=0)
        with self._watching(job_id) as changed:
            while True:
                changed.clear()
                news = await self._read_updates(job_id, after, logs)
                left = self._seconds_left(deadline)
                if news.events or news.output or news.unreadable or not left:
                    return news
                if news.state.is_final and not logs:
                    return news
                await _wait(changed, min(left, pause.next_delay()) if logs else left)

    def close(self) -> None:
        """End all long polls at shutdown. Each returns the job's current state."""
        self._is_closing = True
        for watchers in self._watchers.values():
            for changed in watchers:
                changed.set()

    async def _read_updates(self, job_id: str, after: int, logs: list[LogPosition]) -> News:
        # Events are read first, so that the output covers all that came before them.
        job = self._job(job_id)
        events = self._committer.store.events(job_id, after, PAGE_SIZE)
        is_behind = after + len(events) < job.events
        state = JobState.RUNNING if is_behind and job.state.is_final else job.state
        by_node: dict[str, list[LogPosition]] = {}
        for position in logs:
            by_node.setdefault(_node_of(job, position.worker), []).append(position)
        output: list[Output] = []
        unreadable: list[WorkerId] = []
        for node, positions in by_node.items():
            try:
                found = await self._agents.read_logs(node, positions)
                output += [part for part in found if part.data or part.extent.closed]
            except Unavailable:
                unreadable += [position.worker for position in positions]
        return News(
            events=events, output=output, unreadable=unreadable, state=state, progress=job.progress
        )

    def _seconds_left(self, deadline: float) -> float:
        return 0.0 if self._is_closing else max(0.0, deadline - time.monotonic())

    @contextmanager
    def _watching(self, job_id: str) -> Iterator[asyncio.Event]:
        """Yield an event that is set whenever a change to the job is committed."""
        changed = asyncio.Event()
        watchers = self._watchers.setdefault(job_id, set())
        watchers.add(changed)
        try:
            yield changed
        finally:
            watchers.discard(changed)
            if not watchers:
                del self._watchers[job_id]

    def _wake_watchers(self, effects: Effects) -> None:
        woken = effects.jobs.keys() & self._watchers.keys()
        # The elements that a cancelled array never made end without a change of their own.
        if dropped := {j.id for j in effects.jobs.values() if j.array and j.array.is_dropped}:
            woken |= {job_id for job_id in self._watchers if base_id(job_id) in dropped}
        for job_id in woken:
            for changed in self._watchers[job_id]:
                changed.set()


def _node_of(job: Job, worker: WorkerId) -> str:
    """Return the node on which this attempt of a worker ran, which is where its log is."""
    record = job.workers.get(worker.slot) if worker.job == job.id else None
    if record is None or not 0 <= worker.attempt < record.starts:
        raise NotFound(f"job {job.id} has not started a worker {worker.slot}.")
    return record.node_of(worker.attempt)


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
