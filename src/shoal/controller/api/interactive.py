"""Interactive jobs, which last only while a client holds them, as `shoal shell` does."""

import asyncio

from shoal.controller.storage.committer import Committer
from shoal.errors import InvalidArgument
from shoal.lifecycle import Effects, Job
from shoal.protocol.execs import RETURN_TIMEOUT, SILENCE_TIMEOUT
from shoal.records.jobs import Exit, JobState, WorkerId
from shoal.util import clock

CLIENT_LEFT = "cancelled, since its shell's client went away"
_GRACE = 1.0


class InteractiveJobs:
    """Keeps track of which interactive jobs are held, and ends the others."""

    def __init__(self, committer: Committer) -> None:
        self._committer, self._cluster = committer, committer.cluster
        self._loop = asyncio.get_running_loop()
        self._holders: dict[str, object] = {}
        committer.listeners.append(self._on_commit)
        for job in self._cluster.jobs.values():
            if job.spec.is_interactive:
                reason = "cancelled, since its shell was lost when the controller stopped"
                # A step that waited for its job is not stored, but its client comes back.
                delay = RETURN_TIMEOUT if job.state is JobState.QUEUED else _GRACE
                self._loop.call_later(delay, self._end_unless_held, job.id, reason)

    def hold(self, job: Job, holder: object) -> None:
        if not job.spec.is_interactive or self._holders.setdefault(job.id, holder) != holder:
            raise InvalidArgument(f"job {job.id} is not waiting for a shell.")

    def release(self, job_id: str, reason: str = CLIENT_LEFT, delay: float = 0.0) -> None:
        """Let go of a job, and cancel it unless it is held again within `delay` seconds."""
        self._holders.pop(job_id, None)
        if delay:
            self._loop.call_later(delay, self._end_unless_held, job_id, reason)
        else:
            self._end_unless_held(job_id, reason)

    def finish(self, worker: WorkerId, ending: Exit) -> None:
        """End a job as the command that held it did."""
        self._cluster.shell_exited(clock.now(), worker, ending, _GRACE)
        self._committer.changed()

    def _on_commit(self, effects: Effects) -> None:
        for event in effects.events:
            if event.seq == 1 and (job := effects.jobs.get(event.job)) and job.spec.is_interactive:
                self._loop.call_later(SILENCE_TIMEOUT, self._end_unless_held, job.id, CLIENT_LEFT)

    def _end_unless_held(self, job_id: str, reason: str) -> None:
        job = self._cluster.jobs.get(job_id)
        if job is not None and not job.is_ending and job_id not in self._holders:
            self._cluster.cancel(clock.now(), job_id, reason, _GRACE)
            self._committer.changed()
