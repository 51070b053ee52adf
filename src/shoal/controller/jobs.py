"""What clients can do with jobs."""

import asyncio
import os
import time
from contextlib import suppress

from shoal.backoff import ExponentialBackoff
from shoal.controller.agents import Agents
from shoal.controller.ledger import Ledger
from shoal.errors import NotFound, Unavailable
from shoal.lifecycle import Effects, Job
from shoal.protocol.api import JobStatus, News, Output, WorkerStatus
from shoal.protocol.messages import LogPosition
from shoal.records.jobs import JobSpec, JobState, WorkerId

_EVENTS_AT_ONCE = 1000


class JobDesk:
    def __init__(self, ledger: Ledger, agents: Agents) -> None:
        self._ledger = ledger
        self._cluster = ledger.cluster
        self._agents = agents
        self._last_number = ledger.store.last_job_number()
        self._watchers: dict[str, set[asyncio.Event]] = {}
        ledger.listeners.append(self._wake_watchers)

    async def submit(self, user: str, spec: JobSpec) -> str:
        job = self._cluster.submit(time.time(), self._last_number + 1, user, spec)
        self._last_number += 1
        try:
            await self._ledger.committed()
        except Unavailable:
            # The user is told that it failed, so it must not run when the disk recovers.
            self._cluster.cancel(time.time(), job.id, "its submission could not be stored")
            raise
        return job.id

    async def cancel(self, job_id: str, user: str, grace: float | None) -> None:
        self.job(job_id)
        self._cluster.cancel(time.time(), job_id, f"cancelled by {user}", grace)
        await self._ledger.committed()

    def job(self, job_id: str) -> Job:
        job = self._cluster.jobs.get(job_id) or self._ledger.store.job(job_id)
        if job is None:
            raise NotFound(f"there is no job {job_id!r}. `shoal jobs` lists those that exist.")
        return job

    async def watch(self, job_id: str, after: int, logs: list[LogPosition], wait: float) -> News:
        deadline = time.monotonic() + wait
        pause = ExponentialBackoff(initial=0.02, maximum=0.1, jitter=0)
        changed = asyncio.Event()
        watchers = self._watchers.setdefault(job_id, set())
        watchers.add(changed)
        try:
            while True:
                changed.clear()
                news = await self._news(job_id, after, logs)
                left = deadline - time.monotonic()
                if news.events or news.output or news.unreadable or left <= 0:
                    return news
                if news.state.is_final and not logs:
                    return news
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(left, pause.next_delay()) if logs else left):
                        await changed.wait()
        finally:
            watchers.discard(changed)
            if not watchers:
                del self._watchers[job_id]

    async def _news(self, job_id: str, after: int, logs: list[LogPosition]) -> News:
        # Events are read first, so that the output covers all that came before them.
        job = self.job(job_id)
        events = self._ledger.store.events(job_id, after, _EVENTS_AT_ONCE)
        is_behind = after + len(events) < job.events
        state = JobState.RUNNING if is_behind and job.state.is_final else job.state
        by_node: dict[str, list[LogPosition]] = {}
        for position in logs:
            by_node.setdefault(self._node_of(job, position.worker), []).append(position)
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

    def _node_of(self, job: Job, worker: WorkerId) -> str:
        record = job.workers.get(worker.slot) if worker.job == job.id else None
        if record is None or not 0 <= worker.attempt < record.starts:
            raise NotFound(f"job {job.id} has not started a worker {worker.slot}.")
        return record.node_of(worker.attempt)

    def _wake_watchers(self, effects: Effects) -> None:
        for job_id in effects.jobs.keys() & self._watchers.keys():
            for changed in self._watchers[job_id]:
                changed.set()


def status_of(job: Job) -> JobStatus:
    spec = job.spec
    return JobStatus(
        id=job.id,
        name=spec.name or os.path.basename(spec.command[0]),
        user=job.request.user,
        queue=job.request.queue,
        state=job.state,
        reason=job.reason,
        mode=spec.mode,
        min_workers=spec.min_workers,
        max_workers=spec.max_workers,
        submitted_at=job.submitted_at,
        started_at=job.started_at,
        finished_at=job.finished_at,
        workers=[
            WorkerStatus(
                worker=slot,
                node=worker.node,
                pid=worker.pid,
                state=worker.state,
                attempt=worker.attempt,
                failures=worker.failures,
            )
            for slot, worker in sorted(job.workers.items())
        ],
        failure=job.failure,
        progress=job.progress,
    )
