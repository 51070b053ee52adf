"""The operations that clients can call on jobs: submit, cancel, list, query and watch."""

from collections.abc import Collection
from itertools import islice

from msgspec.structs import replace

from shoal.controller.api import arrays
from shoal.controller.api.access import Caller
from shoal.controller.api.dependencies import awaited_jobs
from shoal.controller.api.job_lookup import JobLookup
from shoal.controller.api.job_status import status_of
from shoal.controller.api.long_polls import LongPolls
from shoal.controller.api.rerun import spec_to_rerun
from shoal.controller.api.visibility import Visibility
from shoal.controller.api.why import delay_by_database, why
from shoal.controller.sessions.agents import AgentSessions
from shoal.controller.storage.bundles import BundleStore
from shoal.controller.storage.checkpoints import CheckpointStore
from shoal.controller.storage.committer import Committer
from shoal.errors import Forbidden, InvalidArgument, JobRejected, Unavailable
from shoal.lifecycle import Job
from shoal.protocol import environment
from shoal.protocol.api import PAGE_SIZE, JobFilter, JobStatus, News, Rerun, Resubmitted
from shoal.protocol.messages import LogPosition
from shoal.records.batch import SignalTarget
from shoal.records.jobs import Event, Exit, JobSpec
from shoal.records.metrics import MAX_POINTS, Series
from shoal.records.scheduling import Why
from shoal.util import clock
from shoal.util.signals import parse_signal

MAX_UNFINISHED_JOBS = 100_000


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
        lookup = JobLookup(committer)
        self._job = lookup.find
        self._polls = LongPolls(committer, agents, lookup)

    async def submit(self, caller: Caller, spec: JobSpec) -> str:
        """Queue a job, and return its id once the job is committed to the database."""
        await self._agents.require_account(caller.name)
        if not self._committer.is_writable:
            await self._committer.require_writable()
        if len(self._cluster.jobs) >= MAX_UNFINISHED_JOBS:
            raise JobRejected(f"{MAX_UNFINISHED_JOBS} jobs are unfinished. Wait until some end.")
        variables = {k: v for k, v in spec.environment.items() if k != environment.TOKEN}
        spec = replace(spec, environment=variables)
        # After a database is restored from a backup, the nodes may know of higher job numbers.
        number = max(self._last_number, self._agents.last_job_seen) + 1
        earlier = None if spec.resume is None else self._job_to_resume(caller, spec.resume)
        awaited = awaited_jobs(spec, self._job, self._committer)
        with (
            self.bundles.attached(str(number), spec.bundle),
            self.checkpoints.inherited(str(number), spec.resume),
        ):
            job = self._cluster.submit(
                clock.now(),
                number,
                caller.name,
                spec,
                caller.groups,
                is_admin=caller.is_admin,
                clock_offset=clock.offset(),
            )
        if earlier is not None:
            job.group = earlier.group.for_resumed_job()
        if awaited or spec.after_namesakes:
            self._cluster.await_jobs(clock.now(), job, awaited)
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
        if caller.name != (owner := job.request.user):
            raise Forbidden(f"job {job_id} is {owner}'s, and only they may rerun it.")
        if job.is_element and (stored := self._committer.store.job(job_id)):
            job = stored  # a cached one would still have the environment of its array
        awaits = arrays.awaits(job, self._committer.shown)
        spec, warnings = spec_to_rerun(job, awaits, asked, self._committer.store, self.bundles)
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

    async def send_signal(
        self, caller: Caller, job_id: str, number: int, target: SignalTarget = SignalTarget.MAIN
    ) -> None:
        """Send a signal to the `target` in each running worker of a job."""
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
            clock.now(), job_id, number, f"signal {number} from {caller.name}", target
        )
        await self._committer.committed()

    async def status(self, caller: Caller, job_id: str, wait: float = 0.0) -> JobStatus:
        """Return a job's status, after waiting up to `wait` seconds for the job to end."""
        job = await self._polls.until_ended(job_id, wait)
        status = self._status(caller, job)
        if job.array is None:
            return status
        return replace(status, elements=arrays.elements_in_brief(job, self._committer.store))

    def statuses(self, caller: Caller, job_ids: list[str]) -> list[JobStatus]:
        """Return the statuses of jobs for a list, in which an array has only counts of elements."""
        return [self._status(caller, self._job(job_id)) for job_id in job_ids]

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

    def metrics(
        self, caller: Caller, job_id: str, names: Collection[str] = (), points: int = MAX_POINTS
    ) -> list[Series]:
        """Return a job's logged series with these names, or all, each with at most `points`."""
        self.visible(caller, job_id).require_full("read its metrics")
        return self._committer.store.metrics(job_id, names, points)

    async def watch(
        self, caller: Caller, job_id: str, after: int, logs: list[LogPosition], wait: float
    ) -> News:
        """Long-poll a job: return its new events and output, waiting up to `wait` seconds.

        `after` is the last event that the client has seen, and `logs` is how far it has read.
        """
        self._visible(caller, self._job(job_id)).require_full("read its logs")
        return await self._polls.news(job_id, after, logs, wait)

    def visible(self, caller: Caller, job_id: str) -> Visibility:
        """Return a job, with what the caller may read of it."""
        return self._visible(caller, self._job(job_id))

    def close(self) -> None:
        """End all long polls at shutdown. Each returns the job's current state."""
        self._polls.close()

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
        visible = self._visible(caller, job)
        status = status_of(visible, shown, self._delay(job), array)
        if visible.is_full and status.worker_seconds:  # a long queue is listed without a query
            return replace(status, metrics=self._committer.store.latest_metrics(job.id))
        return status
