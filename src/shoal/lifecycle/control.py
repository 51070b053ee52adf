"""What users do to a job after its submission: hold, release, requeue and update it."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from shoal.errors import Forbidden, JobRejected
from shoal.lifecycle import jobs
from shoal.lifecycle.arrays import Arrays
from shoal.lifecycle.job_table import JobTable
from shoal.lifecycle.state import AfterTeardown, Job
from shoal.records.control import Changes
from shoal.records.jobs import JobSpec, JobState
from shoal.scheduler import Request, Scheduler
from shoal.util.units import format_duration


class Control:
    """The users' orders for unfinished jobs. `by` is the name of whoever gave one."""

    def __init__(self, table: JobTable, arrays: Arrays) -> None:
        self._table, self._arrays = table, arrays

    def set_held(self, now: float, job_id: str, is_held: bool, by: str) -> None:
        """Hold a job or release it. One that runs goes on, and is held if it is queued again."""
        transition, done = self._table.at(now), "held" if is_held else "released"
        for job in self._named(now, job_id):
            if job.is_held != is_held:
                job.is_held = is_held
                transition.record(job, f"job_{done}", f"{done} by {by}")

    def requeue(self, now: float, job_id: str, by: str) -> None:
        """Stop a job with notice, if it runs, and queue it again. This spends no restart."""
        transition, reason = self._table.at(now), f"requeued by {by}"
        for job in self._named(now, job_id):
            is_leaving = job.teardown and job.teardown.then is not AfterTeardown.RESTART
            if job.state is not JobState.RUNNING or is_leaving:
                continue
            transition.record(job, "job_requeue_requested", reason)
            if job.array is None:
                job.gives_way = True  # or it could keep its resources for ever, limit after limit
                jobs.stop_gracefully(transition, job, AfterTeardown.REQUEUE, reason)

    def update(
        self,
        now: float,
        job_id: str,
        changes: Changes,
        by: str,
        groups: Collection[str] = (),
        *,
        is_admin: bool = False,
    ) -> None:
        """Change a job's options, if it would be admitted like that.

        `groups` are its owner's. `is_admin` says whether `by` administers its queue, and any that
        it moves to. A refusal raises, with nothing changed.
        """
        transition, changed = self._table.at(now), self._named(now, job_id)
        first = changed[0]
        scheduler, spec = transition.scheduler, changes.applied_to(first.spec)
        if changes.given().keys() - {"name"}:
            if changes.queue is not None and first.holding:
                raise JobRejected(
                    f"job {first.id} is running, so it cannot move to another queue. "
                    "Hold it and requeue it first."
                )
            fields = _admit(scheduler, first, spec, changes, groups, is_admin)
            # An element that runs stays in its queue.
            changed = [job for job in changed if changes.queue is None or not job.holding]
            requests = [replace(job.request, **fields) for job in changed]
            if not is_admin:
                _check_extensions(scheduler, changed, requests)
            for job, request in zip(changed, requests, strict=True):
                _register_anew(scheduler, job, request)
        reason = f"updated by {by}: {_describe(changes)}"
        shared = first.spec
        for job in changed:
            job.spec = spec if job.spec is shared else changes.applied_to(job.spec)
            job.changes = job.changes.then(changes) if job.changes else changes
            transition.record(job, "job_updated", reason)

    def _named(self, now: float, job_id: str) -> list[Job]:
        """Return a job or an element, or else an array and then its elements so far.

        Later elements take after their array.
        """
        self._arrays.make(now, job_id)
        return [self._table.jobs[job_id], *self._arrays.elements(job_id)]


def _admit(
    scheduler: Scheduler,
    job: Job,
    spec: JobSpec,
    changes: Changes,
    groups: Collection[str],
    is_admin: bool,
) -> dict[str, object]:
    """Pass a changed job through admission, and return the new fields of its request."""
    old, moves = job.request, changes.queue is not None
    if not moves:
        spec = replace(spec, queue=old.queue, node_label=old.label)
    # A priority that an admin has granted stays good while the job stays in its queue.
    may_exceed = is_admin or (not moves and changes.priority is None)
    new = scheduler.admit(job.id, old.order, old.user, spec, groups, may_exceed)
    # The queue's defaults may have changed since, which is no reason to change the rest.
    names = ("queue", "label", "priority", "time_limit") if moves else changes.given()
    return {name: getattr(new, name) for name in names if name != "name"}


def _check_extensions(scheduler: Scheduler, changed: Sequence[Job], new: Sequence[Request]) -> None:
    """Refuse a longer run on nodes that are reserved: backfill has counted on the present limit."""
    extended = {
        worker.node: job
        for job, request in zip(changed, new, strict=True)
        if job.request.time_limit and (request.time_limit or 0) > job.request.time_limit
        for worker in job.holding.values()
    }
    for waiting, _ in scheduler.waiting() if extended else ():
        for reservation in scheduler.reservations(waiting.job):
            if (job := extended.get(reservation.node)) and job.id != waiting.job:
                raise Forbidden(
                    f"job {job.id} runs on node {reservation.node}, which is reserved for job "
                    f"{waiting.job}, so only an admin may raise its time limit now."
                )


def _register_anew(scheduler: Scheduler, job: Job, request: Request) -> None:
    """Give a job a new request. It keeps its turn and its workers, and asks again as it settles."""
    allocations = [worker.allocation for worker in job.holding.values() if worker.allocation]
    scheduler.release(*allocations)
    scheduler.remove_job(job.id)
    job.request = request
    scheduler.add_job(request, job.turn)
    for allocation in allocations:
        scheduler.restore(allocation)


def _describe(changes: Changes) -> str:
    shown = changes.given()
    if changes.time_limit is not None:
        shown["time_limit"] = format_duration(changes.time_limit)
    return ", ".join(f"{option.replace('_', ' ')} {value}" for option, value in shown.items())
