"""Lists of jobs for people to page through: counted, filtered, and searched by name or id."""

from contextlib import suppress
from dataclasses import dataclass

from shoal.controller.api.access import Caller
from shoal.controller.api.jobs import JobService
from shoal.controller.api.visibility import HIDDEN_NAME, public_name
from shoal.controller.storage.committer import Committer
from shoal.controller.storage.listing import Naming
from shoal.errors import NotFound
from shoal.protocol.api import JobFilter, JobStatus
from shoal.records.arrays import JOB_ID
from shoal.records.job_names import default_name
from shoal.records.jobs import JobSpec, JobState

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
        self._sees_all: dict[tuple[str, str], bool] = {}  # of a user's jobs in a queue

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
            owner = job.request.user, job.request.queue
            if (
                job.state in found
                and not job.is_element
                and self._wanted.matches(*owner, job.state)
                and (not self._text or self._is_named(job.id, owner, job.spec))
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
        for _ in range(MAX_ENDED_SEARCHED // _ENDED_READ_AT_ONCE):
            rows = self._store.finished_namings(self._wanted, before, _ENDED_READ_AT_ONCE)
            for number, user, queue, naming in rows:
                before = number
                if self._is_named(str(number), (user, queue), naming):
                    if len(found) == limit:
                        return EndedJobs(found, int(found[-1].id))
                    found += self.statuses([str(number)])
            if len(rows) < _ENDED_READ_AT_ONCE:
                return EndedJobs(found, None)
        return EndedJobs(found, before)

    def _is_named(self, job: str, owner: tuple[str, str], spec: JobSpec | Naming) -> bool:
        """Return whether a job's name has the text. `owner` is its user and its queue."""
        if spec.name:
            return self._text in spec.name.casefold()
        # A default name is a part of the command, which is much quicker to search than to parse.
        # The one exception must not depend on the command, or a search would tell what that holds.
        if self._text not in " ".join([*spec.command, HIDDEN_NAME]).casefold():
            return False
        if owner not in self._sees_all:
            self._sees_all[owner] = self._jobs.visible(self._caller, job).is_full
        name_of = default_name if self._sees_all[owner] else public_name
        return self._text in name_of(spec.command).casefold()
