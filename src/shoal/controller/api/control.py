"""The operations that change submitted jobs: hold, release, requeue, update and bulk cancel."""

from collections.abc import Iterator, Sequence

from shoal.controller.api.access import Caller, Tokens
from shoal.controller.api.dependencies import awaited_jobs
from shoal.controller.api.jobs import JobService
from shoal.controller.api.visibility import Visibility
from shoal.controller.storage.committer import Committer
from shoal.errors import InvalidArgument, JobRejected, Unavailable
from shoal.lifecycle import Job
from shoal.lifecycle.revival import KEPT_SECONDS
from shoal.lifecycle.state import AfterTeardown
from shoal.protocol.api import JobFilter
from shoal.protocol.control import Cancelled, Selection
from shoal.records.arrays import base_id, index_of
from shoal.records.control import Changes
from shoal.records.jobs import JobState
from shoal.util import clock
from shoal.util.units import format_duration


class JobControl:
    """Carries out clients' orders for jobs, and returns once they are on disk.

    Every job of a request is checked before any is changed, with no pause in between.
    """

    def __init__(self, committer: Committer, jobs: JobService, tokens: Tokens) -> None:
        self._committer, self._cluster = committer, committer.cluster
        self._jobs, self._tokens = jobs, tokens

    async def set_held(self, caller: Caller, ids: Sequence[str], is_held: bool) -> None:
        await self._committer.require_writable()
        for job in self._unfinished(caller, ids, "hold" if is_held else "release"):
            self._cluster.control.set_held(clock.now(), job.id, is_held, caller.name)
        await self._commit()

    async def requeue(self, caller: Caller, ids: Sequence[str], hold: bool = False) -> None:
        await self._committer.require_writable()
        now, control, revival = clock.now(), self._cluster.control, self._cluster.revival
        named = self._named(caller, ids, "requeue")
        ended = {each.id: each for job in named for each in revival.ended(job)}
        for job in named:
            if not job.spec.may_requeue:
                raise JobRejected(f"job {job.id} was submitted as one that is never requeued.")
            if job.state.is_final and job.spec.script and not revival.ended(job):
                raise InvalidArgument(
                    f"cannot requeue job {job.id}: a job that has run is kept for only "
                    f"{format_duration(KEPT_SECONDS)} after its end, or until the controller "
                    "restarts. Submit it again."
                )
        plain = [job.id for job in named if not (job.spec.script and _may_return(job))]
        if plain or not named:
            self._unfinished(caller, plain, "requeue")
        for job in ended.values():
            revival.check(now, job, self._tokens.groups_of(job.request.user))
        for job in ended.values():
            revival.revive(now, job, f"requeued by {caller.name}")
        for job in named:
            control.requeue(now, job.id, caller.name, even_ending=job.id not in plain)
            if hold:
                control.set_held(now, job.id, True, caller.name)
        await self._commit()

    async def update(self, caller: Caller, job_id: str, changes: Changes) -> None:
        if not changes.given():
            raise InvalidArgument(
                "nothing to change was given. Give --priority, --time-limit, --queue or --name."
            )
        await self._committer.require_writable()
        (job,) = self._unfinished(caller, [job_id], "update")
        is_admin = caller.is_admin or all(
            self._cluster.scheduler.may_administer(caller.name, caller.groups, queue)
            for queue in (job.request.queue, changes.queue or job.request.queue)
        )
        groups = self._tokens.groups_of(job.request.user)
        awaited = []
        if changes.dependencies is not None:
            awaited = awaited_jobs(
                changes.applied_to(job.spec),
                lambda other: self._jobs.visible(caller, other).job,
                self._committer,
                index_of(job.id),
            )
        self._cluster.control.update(
            clock.now(),
            job.id,
            changes,
            caller.name,
            groups,
            is_admin=is_admin,
            awaited=awaited,
            clock_offset=clock.offset(),
        )
        await self._commit()

    async def cancel(self, caller: Caller, wanted: Selection) -> Cancelled:
        if not (wanted.jobs or wanted.has_filter):
            raise InvalidArgument(
                "say which jobs to cancel: give their ids, or --mine, --name, --queue or --state."
            )
        await self._committer.require_writable()
        named = self._named(caller, wanted.jobs, "cancel")
        ended = {job.id: job.state for job in named if job.state.is_final}
        chosen = list(self._select(caller, wanted, named))
        whole = {job.id for job in chosen if wanted.state is None}
        reason = f"cancelled by {caller.name}"
        for job in chosen:
            if wanted.state is not None and job.array is not None:
                self._cluster.arrays.cancel_unmade(clock.now(), job.id)
            else:
                self._cluster.cancel(clock.now(), job.id, reason)
        await self._commit()
        # An array that is cancelled whole stands for its elements.
        ids = [job.id for job in chosen if not (job.is_element and base_id(job.id) in whole)]
        return Cancelled(ids, ended)

    def _select(self, caller: Caller, wanted: Selection, named: list[Job]) -> Iterator[Job]:
        """Yield the unfinished jobs that match, of those that the caller may cancel."""
        cluster = self._cluster
        candidates = {job.id: job for job in named if not job.state.is_final}
        for job_id in list(candidates):
            candidates |= {each.id: each for each in cluster.arrays.elements(job_id)}
        place = JobFilter(
            user=caller.name if wanted.mine else None,
            queue=wanted.queue and wanted.queue.removeprefix("root."),
        )
        for job in (candidates if wanted.jobs else cluster.jobs).values():
            visible = Visibility.of(caller, job, cluster.scheduler)
            if (
                visible.is_full
                and place.matches(job.request.user, job.request.queue, job.state)
                and (wanted.name is None or wanted.name == visible.name())
                and (wanted.state is None or self._is_in_state(job, wanted.state))
            ):
                yield job

    def _is_in_state(self, job: Job, state: str) -> bool:
        """Return whether a job is in a state. An array stands for its unmade elements here."""
        if job.array is not None:
            is_queued = self._cluster.arrays.has_unmade(job.id)
        elif state == JobState.RUNNING:
            return job.state is JobState.RUNNING
        else:
            is_queued = job.state is JobState.QUEUED
        return is_queued and (state == JobState.QUEUED or (state == "held" and job.is_held))

    def _named(self, caller: Caller, ids: Sequence[str], verb: str) -> list[Job]:
        found = [self._jobs.visible(caller, job_id) for job_id in dict.fromkeys(ids)]
        for visible in found:
            visible.require_full(f"{verb} it")
        return [visible.job for visible in found]

    def _unfinished(self, caller: Caller, ids: Sequence[str], verb: str) -> list[Job]:
        if not (found := self._named(caller, ids, verb)):
            raise InvalidArgument(f"say which jobs to {verb}: give their ids.")
        for job in found:
            if job.state.is_final or job.is_ending:
                how = f"has ended as {job.state}" if job.state.is_final else "is being ended"
                raise InvalidArgument(
                    f"cannot {verb} job {job.id}, which {how}. Nothing was changed. "
                    f"`shoal rerun {job.id}` submits it again."
                )
        return found

    async def _commit(self) -> None:
        try:
            await self._committer.committed()
        except Unavailable as error:
            raise Unavailable(
                f"{error}. The change is pending: it takes effect once the database can be "
                "written, unless the controller stops first."
            ) from None


def _may_return(job: Job) -> bool:
    """Return False while a job is being cancelled, or it could escape by requeueing itself."""
    return job.teardown is None or job.teardown.then is not AfterTeardown.CANCEL
