"""The operations that clients can call on jobs: submit, cancel, list, query and watch."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice

from msgspec.structs import replace

from shoal.backoff import ExponentialBackoff
from shoal.controller.api import arrays
from shoal.controller.api.access import Caller
from shoal.controller.api.job_status import status_of
from shoal.controller.api.rerun import spec_to_rerun
from shoal.controller.api.visibility import Visibility
from shoal.controller.api.why import delay_by_database, why
from shoal.controller.sessions.agents import AgentSessions
from shoal.controller.storage.bundles import BundleStore
from shoal.controller.storage.checkpoints import CheckpointStore
from shoal.controller.storage.committer import Committer
from shoal.errors import Forbidden, InvalidArgument, JobRejected, NotFound, Unavailable
from shoal.lifecycle import Effects, Job
from shoal.lifecycle.arrays import unmade_element
from shoal.protocol import environment
from shoal.protocol.api import PAGE_SIZE, JobFilter, JobStatus, News, Output, Rerun, Resubmitted
from shoal.protocol.messages import LogPosition
from shoal.records.arrays import JOB_ID, base_id, index_of
from shoal.records.dependencies import Dependency, dependencies_of
from shoal.records.jobs import Event, Exit, JobSpec, JobState, WorkerId
from shoal.records.scheduling import Why
from shoal.util import clock
from shoal.util.signals import parse_signal

MAX_UNFINISHED_JOBS = 100_000
_FINISHED_JOBS_CACHED = 16


class JobService:
    """Answers clients' requests about jobs, and checks their permissions.

    Nothing of a job leaves this class but through a `Visibility` for the caller.
    """

    def __init__(
        self,
        committer: Committer,
        agents: AgentSessions,
        bundles: BundleStore,
        checkpoints: CheckpointStore,
    ) -> None:
        self.bundles, self.checkpoints = bundles, checkpoints
        self._committer = committer
        self._cluster = committer.cluster
        self._agents = agents
        self._last_number = committer.store.last_job_number()
        self._watchers: dict[str, set[asyncio.Event]] = {}
        self._finished: dict[str, Job] = {}  # those read last, with the latest at the end
        self._is_closing = False
        committer.listeners.append(self._wake_watchers)

    async def submit(self, caller: Caller, spec: JobSpec) -> str:
        """Queue a job, and return its id once the job is committed to the database."""
        if not self._committer.is_writable:
            await self._committer.require_writable()
        if len(self._cluster.jobs) >= MAX_UNFINISHED_JOBS:
            raise JobRejected(f"{MAX_UNFINISHED_JOBS} jobs are unfinished. Wait until some end.")
        variables = {k: v for k, v in spec.environment.items() if k != environment.TOKEN}
        spec = replace(spec, environment=variables)
        # After a database is restored from a backup, the nodes may know of higher job numbers.
        number = max(self._last_number, self._agents.last_job_seen) + 1
        earlier = None if spec.resume is None else self._job_to_resume(caller, spec.resume)
        awaited = {each.job: self._awaited(each) for each in dependencies_of(spec)}
        with (
            self.bundles.attached(str(number), spec.bundle),
            self.checkpoints.inherited(str(number), spec.resume),
        ):
            job = self._cluster.submit(
                clock.now(), number, caller.name, spec, caller.groups, is_admin=caller.is_admin
            )
        if earlier is not None:
            job.group = earlier.group.for_resumed_job()
        if awaited:
            self._cluster.await_jobs(clock.now(), job, awaited.values())
        self._last_number = number
        try:
            await self._committer.committed()
        except Unavailable:
            self._withdraw(job)
            raise
        return job.id

    async def rerun(self, caller: Caller, job_id: str, asked: Rerun) -> Resubmitted:
        """Submit the caller's own job again. Its command would run with the caller's secrets."""
        job = self._job(job_id)
        if job.spec.is_interactive:
            raise JobRejected(f"job {job_id} was a shell. Start another with `shoal shell`.")
        if caller.name != (owner := job.request.user):
            raise Forbidden(f"job {job_id} is {owner}'s, and only they may rerun it.")
        if job.is_element and (stored := self._committer.store.job(job_id)):
            job = stored  # a cached one would still have the environment of its array
        spec, warnings = spec_to_rerun(job, asked, self._committer.store, self.bundles)
        return Resubmitted(await self.submit(caller, spec), warnings)

    async def cancel(self, caller: Caller, job_id: str, grace: float | None) -> None:
        visible = self._visible(caller, self._job(job_id))
        visible.require_full("cancel it")
        if visible.job.state.is_final:
            return
        await self._committer.require_writable()
        if grace is not None and not caller.is_admin:
            without_own_grace = replace(visible.job.request, grace=None)
            grace = self._cluster.scheduler.grace_of(without_own_grace, grace)
        self._cluster.cancel(clock.now(), job_id, f"cancelled by {caller.name}", grace)
        try:
            await self._committer.committed()
        except Unavailable as error:
            raise Unavailable(
                f"{error}. The cancel is pending: it takes effect once the database can be "
                "written, unless the controller stops first."
            ) from None

    async def send_signal(self, caller: Caller, job_id: str, number: int) -> None:
        """Send a signal to the main process of each running worker of a job."""
        visible = self._visible(caller, self._job(job_id))
        visible.require_full("signal it")
        parse_signal(number)
        await self._committer.require_writable()
        signalled = [visible.job, *self._cluster.arrays.elements(job_id)]
        nodes = {w.node for job in signalled for w in job.holding.values() if w.has_process}
        if not nodes:
            raise InvalidArgument(
                f"no signal was sent: job {job_id} is {visible.job.state}, and no worker runs."
            )
        for node in sorted(nodes):
            self._agents.require_signals(node)
        self._cluster.send_signal(
            clock.now(), job_id, number, f"signal {number} from {caller.name}"
        )
        await self._committer.committed()

    async def status(self, caller: Caller, job_id: str, wait: float = 0.0) -> JobStatus:
        """Return a job's status, after waiting up to `wait` seconds for the job to end."""
        deadline = time.monotonic() + wait
        with self._watching(job_id) as changed:
            while not (job := self._job(job_id)).state.is_final and (
                left := self._seconds_left(deadline)
            ):
                changed.clear()
                await _wait(changed, left)
        status = self._status(caller, job)
        if job.array is None:
            return status
        return replace(status, elements=arrays.elements_in_brief(job, self._committer.store))

    def elements(self, caller: Caller, job_id: str, skip: int, limit: int) -> list[JobStatus]:
        """Return up to `limit` of an array's elements, after the first `skip`."""
        if (job := self._job(job_id)).array is None:
            raise InvalidArgument(f"job {job_id} is not an array, so it has no elements.")
        found = arrays.elements(job, self._committer.shown, self._committer.store, skip, limit)
        return [self._status(caller, element) for element in found]

    def unfinished(
        self, caller: Caller, wanted: JobFilter, limit: int | None = None
    ) -> list[JobStatus]:
        """Return the queued and running jobs that match `wanted`, oldest first.

        An array stands for its elements.
        """
        jobs = (job for job in self._committer.shown.jobs.values() if not job.is_element)
        matching = (j for j in jobs if wanted.matches(j.request.user, j.request.queue, j.state))
        return [self._status(caller, job) for job in islice(matching, limit)]

    def finished(
        self,
        caller: Caller,
        wanted: JobFilter,
        before: int | None,
        limit: int,
        *,
        with_workers: bool = False,
    ) -> list[JobStatus]:
        """Return up to `limit` ended jobs that match, with ids below `before`, newest first."""
        jobs = self._committer.store.finished_jobs(wanted, before, limit, with_workers=with_workers)
        return [self._status(caller, job) for job in jobs]

    def why(self, caller: Caller, job_id: str) -> Why:
        job = self._job(job_id)
        if delay := self._delay(job):
            return Why(reason="database", message=f"{delay}.")
        shown = self._committer.shown

        def explain(job: Job) -> Why:
            return why(self._visible(caller, job), shown.scheduler, clock.now())

        return explain(job) if job.spec.array is None else arrays.why(job, shown, explain)

    def events(self, caller: Caller, job_id: str, after: int) -> list[Event]:
        """Return one page of a job's events, those with a sequence number above `after`."""
        visible = self._visible(caller, self._job(job_id))
        return list(map(visible.event, self._committer.store.events(job_id, after, PAGE_SIZE)))

    def latest_events(self, caller: Caller, job_id: str) -> list[Event]:
        return self.events(caller, job_id, max(0, self._job(job_id).events - PAGE_SIZE))

    async def watch(
        self, caller: Caller, job_id: str, after: int, logs: list[LogPosition], wait: float
    ) -> News:
        """Long-poll a job: return its new events and output, waiting up to `wait` seconds.

        `after` is the last event that the client has seen, and `logs` is how far it has read.
        """
        self._visible(caller, self._job(job_id)).require_full("read its logs")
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

    def visible(self, caller: Caller, job_id: str) -> Visibility:
        """Return a job, with what the caller may read of it."""
        return self._visible(caller, self._job(job_id))

    def close(self) -> None:
        """End all long polls at shutdown. Each returns the job's current state."""
        self._is_closing = True
        for watchers in self._watchers.values():
            for changed in watchers:
                changed.set()

    def _job(self, job_id: str) -> Job:
        job = self._committer.shown.jobs.get(job_id) or self._finished_job(job_id)
        if job is None and (index := index_of(job_id)) is not None:
            array = self._job(base_id(job_id))
            if array.array is None or (job := unmade_element(array, index)) is None:
                raise NotFound(
                    f"job {array.id} has no element {index}. `shoal status {array.id}` shows it."
                )
        if job is None:
            if JOB_ID.fullmatch(job_id) and int(job_id) <= self._committer.store.last_deleted():
                raise NotFound(
                    f"job {job_id} ended long ago, and has been deleted. The config's [retention] "
                    "says how long jobs are kept."
                )
            raise NotFound(f"there is no job {job_id!r}. `shoal jobs` lists those that exist.")
        return job

    def _awaited(self, dependency: Dependency) -> Job:
        try:
            return self._job(dependency.job)
        except NotFound as error:
            flag = dependency.condition.replace("_", "-")
            raise JobRejected(f"--{flag} names an unknown job: {error}") from None

    def _job_to_resume(self, caller: Caller, job_id: str) -> Job:
        job = self._job(job_id)
        if caller.name != (owner := job.request.user):
            raise Forbidden(f"job {job_id} is {owner}'s, and only they may resume it.")
        if not job.state.is_final:
            raise JobRejected(f"job {job_id} is still {job.state}. Resume it once it has ended.")
        if not job.is_resumable:
            raise JobRejected(
                f"job {job_id} has no checkpoint to resume. One is kept only for a training job "
                "that fails at its time limit. Leave out --resume to start anew."
            )
        return job

    def _finished_job(self, job_id: str) -> Job | None:
        """Read an ended job, from a cache if it can: its logs take many requests to read."""
        if not JOB_ID.fullmatch(job_id):  # it may hold text that SQLite cannot take
            return None
        store = self._committer.store
        job = self._finished.pop(job_id, None)
        if job is None or not store.events(job_id, 0, 1):  # it may have been deleted since
            job = store.job(job_id)
        if job is not None and job.state.is_final:
            self._finished[job_id] = job
            if len(self._finished) > _FINISHED_JOBS_CACHED:
                del self._finished[next(iter(self._finished))]
        return job

    def _withdraw(self, job: Job) -> None:
        """End a job whose submission failed, so that it does not start when the disk recovers."""
        now = clock.now()
        self._cluster.cancel(now, job.id, "its submission could not be stored")
        withdrawn = [job, *self._cluster.arrays.elements(job.id)]
        for worker in [each.id_of(w) for each in withdrawn for w in each.holding.values()]:
            self._cluster.worker_reported(now, worker, None, None, Exit(never_started=True))

    def _visible(self, caller: Caller, job: Job) -> Visibility:
        return Visibility.of(caller, job, self._cluster.scheduler)

    def _delay(self, job: Job) -> str:
        return "" if self._committer.is_writable else delay_by_database(job, self._cluster)

    def _status(self, caller: Caller, job: Job) -> JobStatus:
        shown = self._committer.shown
        array = None if job.array is None else arrays.summary(job, shown)
        return status_of(self._visible(caller, job), shown.scheduler, self._delay(job), array)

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
