"""The events that come from workers themselves: of their training, checkpoints and notice."""

from shoal.lifecycle import eviction, generations, notice, recovery_stats, workers
from shoal.lifecycle.job_table import JobTable
from shoal.records.jobs import Progress, WorkerId, WorkerState
from shoal.records.membership import Commit, Presence
from shoal.records.notice import Caller

# The remedy is given here because the worker may be killed before it prints its own error.
_BEGAN_NEXT_CALL = (
    "began another call of iterate or train, though the one before it had not ended "
    "(let a failed script exit, and leave retries to --max-restarts)"
)
_SCRIPT_DIED = "lost its training script in the middle of a call, while its command went on"


class WorkerMessages:
    """The part of a `Cluster` that has one method for each message from a worker."""

    def __init__(self, table: JobTable) -> None:
        self._table = table

    def worker_present(self, now: float, worker_id: WorkerId, presence: Presence) -> None:
        """Record a worker's report of its own training state, such as that it is ready to join."""
        if not (found := self._table.find(worker_id)):
            return
        transition, (job, worker) = self._table.at(now), found
        if worker.presence.left:
            return  # this is the next command of a wrapper script, about to be stopped
        if presence.call > job.group.call:
            workers.abandon(transition, job, worker, _BEGAN_NEXT_CALL)
            return
        worker.presence = presence
        transition.touch(job, worker)
        group = job.group
        group.is_open = group.is_open or presence.call == group.call
        recovery_stats.count_repeats(job, presence)
        if presence.left and worker.stopping is not None:
            workers.skip_grace(transition, job, worker)

    def worker_advanced(self, worker_id: WorkerId, progress: Progress) -> None:
        """Record a job's training progress.

        It is not worth a database write of its own, and is stored with the job's next change.
        """
        if found := self._table.find(worker_id):
            job = found[0]
            if job.progress is None or job.progress.rounds != progress.rounds:
                job.group.failed_syncs = 0
            job.progress = progress
            recovery_stats.record_progress(job, progress.call, progress.rounds)

    def worker_hung(self, now: float, worker_id: WorkerId, reason: str) -> None:
        """Kill a worker that has stopped making progress, and count that as its failure."""
        if found := self._table.find(worker_id):
            workers.abandon(self._table.at(now), *found, reason)

    def worker_hung_up(self, now: float, worker_id: WorkerId) -> None:
        """Handle a worker's closed connection: in the middle of training, that is a failure."""
        found = self._table.find(worker_id)
        if found and found[1].stopping is None and generations.is_inside_call(*found):
            workers.abandon(self._table.at(now), *found, _SCRIPT_DIED)

    def worker_gave_up(self, now: float, worker_id: WorkerId, reason: str, traceback: str) -> None:
        """Fail the job at once: the worker met an error that a restart would meet again."""
        if (found := self._table.find(worker_id)) and not found[0].is_ending:
            # One that is being killed as failed is replaced, whatever it says before it dies.
            if (order := found[1].stopping) and order.outcome is WorkerState.FAILED:
                return
            workers.give_up(self._table.at(now), *found, reason, traceback)

    def worker_called(self, now: float, worker_id: WorkerId, caller: Caller) -> None:
        """Record the report of a worker's process that calls `should_stop()` or `requeue()`."""
        if found := self._table.find(worker_id):
            transition, (job, worker) = self._table.at(now), found
            is_first = not worker.heeds_notice
            notice.record_caller(transition, job, worker, caller)
            if is_first and worker.node in self._table.draining:
                eviction.drain(transition, [found], worker.node)

    def agree_to_stop(
        self, now: float, job_id: str, callers: notice.Callers, listening_since: float
    ) -> float:
        """Settle the call at which a job's workers stop, as far as `callers` allow.

        Returns when to try again, unless they report something first.
        """
        return notice.agree(self._table.at(now), self._table.jobs[job_id], callers, listening_since)

    def worker_left(self, now: float, worker_id: WorkerId) -> None:
        """Stop what remains of a worker whose processes have ended by `requeue()`."""
        if (found := self._table.find(worker_id)) and found[1].stopping:
            workers.skip_grace(self._table.at(now), *found)

    def worker_refused(self, now: float, worker_id: WorkerId) -> None:
        """Record that a given-up worker was told so. Whatever its exit code, it did not finish."""
        if found := self._table.find_given_up(worker_id):
            found[1].last_start = None
            self._table.at(now).touch(*found)

    def accepts_checkpoint(
        self, worker_id: WorkerId, call: int, rounds: int, is_final: bool
    ) -> bool:
        """Return whether to store a checkpoint that a worker offers after `rounds` iterations.

        The worker must be a live member of the `iterate` or `train` call under way. Unless it is
        the final one, the checkpoint must be no older than the one already stored.
        """
        if not (found := self._table.find(worker_id)):
            return False
        group = found[0].group
        return (
            found[1].admitted and call == group.call and (is_final or rounds >= (group.saved or 0))
        )

    def saved(self, now: float, job_id: str, rounds: int, commit: Commit | None) -> None:
        """Record that an accepted checkpoint is on disk.

        With `commit` it is the final one, and ends the job's current `iterate` or `train` call.
        """
        transition, job = self._table.at(now), self._table.jobs[job_id]
        transition.touch(job)
        job.group.saved = rounds
        if commit is not None:
            generations.commit(transition, job, commit)
