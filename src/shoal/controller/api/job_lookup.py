"""Finding a job by its id: an unfinished one, an ended one, or an element that is not yet made."""

from shoal.controller.storage.committer import Committer
from shoal.errors import NotFound
from shoal.lifecycle import Job
from shoal.lifecycle.arrays import unmade_element
from shoal.records.arrays import JOB_ID, base_id, index_of

_FINISHED_JOBS_CACHED = 16


class JobLookup:
    """The jobs as clients are shown them. It checks no permission."""

    def __init__(self, committer: Committer) -> None:
        self._committer = committer
        self._finished: dict[str, Job] = {}  # those read last, with the latest at the end

    def find(self, job_id: str) -> Job:
        """Return a job, or raise NotFound with the reason why there is none."""
        job = self._committer.shown.jobs.get(job_id) or self._finished_job(job_id)
        if job is None and (index := index_of(job_id)) is not None:
            array = self.find(base_id(job_id))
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

    def _finished_job(self, job_id: str) -> Job | None:
        """Read an ended job, from a cache if it can: its logs take many requests to read."""
        if not JOB_ID.fullmatch(job_id):  # it may hold text that SQLite cannot take
            return None
        store = self._committer.store
        job = self._finished.pop(job_id, None)
        # Since then it may have been deleted, or have run again.
        if job is None or len(store.events(job_id, job.events - 1, 2)) != 1:
            job = store.job(job_id)
        if job is not None and job.state.is_final:
            self._finished[job_id] = job
            if len(self._finished) > _FINISHED_JOBS_CACHED:
                del self._finished[next(iter(self._finished))]
        return job
