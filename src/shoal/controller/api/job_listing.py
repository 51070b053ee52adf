"""Lists of jobs for people to page through: counted, filtered, and searched by name or id."""

from contextlib import suppress
from dataclasses import dataclass

from shoal.controller.api.access import Caller
from shoal.controller.api.jobs import JobService
from shoal.controller.api.visibility import Visibility
from shoal.controller.storage.committer import Committer
from shoal.errors import NotFound
from shoal.lifecycle import Job
from shoal.protocol.api import JobFilter, JobStatus
from shoal.records.arrays import JOB_ID
from shoal.records.job_names import programs_of
from shoal.records.jobs import JobState

MAX_ENDED_SEARCHED = 10_000  # for one page, so that it takes a bounded time whatever it finds
_ENDED_READ_AT_ONCE = 1000


@dataclass(frozen=True)
class EndedJobs:
    """A page of ended jobs. The next has the ids below `next_before`, if there may be one."""

    jobs: list[JobStatus]
    next_before: int | None


class JobListing:
    """The jobs that pass a filter, and whose names, as the caller sees them, contain `text`.

    An array stands for its elements. Letter case does not matter.
    """

    def __init__(
        self,
        jobs: JobService,
        committer: Committer,
        caller: Caller,
        wanted: JobFilter,
        text: str = "",
    ) -> None:
        self._jobs, self._cluster, self._store = jobs, committer.shown, committer.store
        self._caller, self._wanted, self._text = caller, wanted, text.casefold()

    def with_id(self) -> list[JobStatus]:
        """Return the job or the element whose id is the text, if there is one."""
        found = []
        if JOB_ID.fullmatch(job_id := self._text.removeprefix("#")):
            with suppress(NotFound):
                found = self.statuses([job_id])
        return [job for job in found if self._wanted.matches(job.user, job.queue, job.state)]

    def unfinished(self) -> dict[JobState, list[str]]:
        """Return the ids of the running and of the queued jobs, oldest first."""
        found: dict[JobState, list[str]] = {JobState.RUNNING: [], JobState.QUEUED: []}
        for job in self._cluster.jobs.values():
            request = job.request
            if (
                job.state in found
                and not job.is_element
                and self._wanted.matches(request.user, request.queue, job.state)
                and (not self._text or self._has_text(job))
            ):
                found[job.state].append(job.id)
        return found

    def count_ended(self) -> int:
        """Return how many ended jobs pass the filter, whatever their names."""
        return self._store.count_finished(self._wanted)

    def ended(self, before: int | None, limit: int) -> EndedJobs:
        """Return up to `limit` ended jobs with ids below `before`, newest first."""
        if self._text:
            return self._search_ended(before, limit)
        jobs = self._jobs.finished(self._caller, self._wanted, before, limit + 1)
        return EndedJobs(jobs[:limit], int(jobs[limit - 1].id) if jobs[limit:] else None)

    def statuses(self, ids: list[str]) -> list[JobStatus]:
        return self._jobs.statuses(self._caller, ids)

    def _search_ended(self, before: int | None, limit: int) -> EndedJobs:
        found: list[JobStatus] = []
        read = 0
        for _ in range(MAX_ENDED_SEARCHED // _ENDED_READ_AT_ONCE):
            namings = self._store.finished_namings(self._wanted, before, _ENDED_READ_AT_ONCE)
            for number, naming in namings:
                if self._may_have_text(naming.name, naming.command):
                    if len(found) == limit or read == _ENDED_READ_AT_ONCE:
                        return EndedJobs(found, before)
                    read += 1
                    (job,) = self.statuses([str(number)])
                    found += [job] if self._text in job.name.casefold() else []
                before = number
            if len(namings) < _ENDED_READ_AT_ONCE:
                return EndedJobs(found, None)
        return EndedJobs(found, before)

    def _has_text(self, job: Job) -> bool:
        if not self._may_have_text(job.spec.name, job.spec.command):
            return False
        visible = Visibility.of(self._caller, job, self._cluster.scheduler)
        return self._text in visible.name().casefold()

    def _may_have_text(self, name: str, command: tuple[str, ...]) -> bool:
        """Rule out most jobs quickly. One without a name is called after one of its programs."""
        if name:
            return self._text in name.casefold()
        return self._text in " ".join(command).casefold() and any(
            self._text in program.name.casefold() for program in programs_of(command)
        )
