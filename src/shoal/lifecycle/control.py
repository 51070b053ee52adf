"""What users do to a job after its submission: hold, release, requeue and update it."""

import math
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from shoal.errors import Forbidden, InvalidArgument, JobRejected
from shoal.lifecycle import jobs
from shoal.lifecycle.arrays import Arrays
from shoal.lifecycle.dependencies import Dependencies
from shoal.lifecycle.job_table import JobTable
from shoal.lifecycle.state import AfterTeardown, Job, Teardown
from shoal.records.control import Changes
from shoal.records.jobs import JobSpec, JobState
from shoal.scheduler import Request, Scheduler
from shoal.scheduler.queue_mapping import find_queues
from shoal.util.units import format_duration

# The changes for which a job passes through admission again.
_OF_PLACE = frozenset({"queue", "node_label", "required_nodes", "excluded_nodes"})
_OF_REQUEST = _OF_PLACE | {"priority", "time_limit", "lifts_time_limit"}


class Control:
    """The users' orders for unfinished jobs. `by` is the name of whoever gave one."""

    def __init__(self, table: JobTable, arrays: Arrays, dependencies: Dependencies) -> None:
        self._table, self._arrays, self._dependencies = table, arrays, dependencies

    def set_held(self, now: float, job_id: str, is_held: bool, by: str) -> None:
        """Hold a job or release it. One that runs goes on, and is held if it is queued again."""
        transition, done = self._table.at(now), "held" if is_held else "released"
        for job in self._named(now, job_id):
            if job.is_held != is_held:
                job.is_held = is_held
                transition.record(job, f"job_{done}", f"{done} by {by}")

    def requeue(self, now: float, job_id: str, by: str, *, even_ending: bool = False) -> None:
        """Stop a job with notice, if it runs, and queue it again. This spends no restart.

        With `even_ending`, a job that is being stopped for good is queued again instead.
        """
        transition, reason = self._table.at(now), f"requeued by {by}"
        for job in self._named(now, job_id):
            is_leaving = job.teardown and job.teardown.then is not AfterTeardown.RESTART
            if even_ending and job.is_ending and job.holding:
                job.teardown = Teardown(AfterTeardown.REQUEUE, reason)
                job.timed_out, job.failure, job.cause, job.reason = False, None, None, ""
                job.succeeded = 0
            elif job.state is not JobState.RUNNING or is_leaving:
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
        awaited: Collection[Job] = (),
        clock_offset: float = 0.0,
    ) -> None:
        """Change a job's options, if it would be admitted like that.

        `groups` are its owner's. `is_admin` says whether `by` administers its queue, and any that
        it moves to. `awaited` are the jobs that its new dependencies name. A refusal raises, with
        nothing changed.
        """
        transition, changed = self._table.at(now), self._named(now, job_id)
        first = changed[0]
        scheduler, spec = transition.scheduler, changes.applied_to(first.spec)
        _check_applies(first, changes)
        self._dependencies.refuse_cycle(first, changes.dependencies or ())
        if not _OF_REQUEST.isdisjoint(changes.given()):
            fields = _admit(scheduler, first, spec, changes, groups, is_admin)
            # An element that runs stays where it is.
            changed = [job for job in changed if not (_moves(changes) and job.holding)]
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
            if changes.begin is not None:  # an array keeps it for its elements
                job.not_before = changes.begin - clock_offset if job is first else None
        if changes.dependencies is not None:
            self._dependencies.begin(now, first, awaited)

    def _named(self, now: float, job_id: str) -> list[Job]:
        """Return a job or an element, or else an array and then its elements so far.

        Later elements take after their array.
        """
        self._arrays.make(now, job_id)
        return [self._table.jobs[job_id], *self._arrays.elements(job_id)]


def _moves(changes: Changes) -> bool:
    return not _OF_PLACE.isdisjoint(changes.given())


def _check_applies(job: Job, changes: Changes) -> None:
    """Refuse a change that means nothing for this job, or comes too late for it."""
    if changes.array_limit is not None and job.array is None:
        raise InvalidArgument(f"job {job.id} is not an array, so it has no limit on its elements.")
    if not job.holding:
        return
    if _moves(changes):
        where = "other nodes" if changes.queue is None else "another queue"
        raise JobRejected(
            f"job {job.id} is running, so it cannot move to {where}. Hold it and requeue it first."
        )
    if changes.dependencies is not None or changes.begin is not None:
        raise JobRejected(
            f"job {job.id} is running, so it waits for nothing. Hold it and requeue it first."
        )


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
        keeps_label = changes.node_label is None and not changes.required_nodes
        spec = replace(
            spec, queue=old.queue, node_label=old.label if keeps_label else spec.node_label
        )
    # A priority that an admin has granted stays good while the job stays in its queue.
    may_exceed = is_admin or (not moves and changes.priority is None)
    new = scheduler.admit(job.id, old.order, old.user, spec, groups, may_exceed)
    # The queue's defaults may have changed since, which is no reason to change the rest.
    names = {"queue", "priority", "time_limit"} & (_OF_REQUEST if moves else changes.given().keys())
    if _moves(changes):
        names |= {"label", "node_choice", "resources"}
    fields = {name: getattr(new, name) for name in names}
    if changes.lifts_time_limit:
        fields["time_limit"] = find_queues(scheduler.policy, new.queue)[0].max_time_limit
    return fields


def _check_extensions(scheduler: Scheduler, changed: Sequence[Job], new: Sequence[Request]) -> None:
    """Refuse a longer run on nodes that are reserved: backfill has counted on the present limit."""
    extended = {
        worker.node: job
        for job, request in zip(changed, new, strict=True)
        if job.request.time_limit and (request.time_limit or math.inf) > job.request.time_limit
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
    if shown.pop("lifts_time_limit", False):
        shown["time_limit"] = "lifted"
    shown |= {name: "changed" for name, value in shown.items() if isinstance(value, tuple | dict)}
    return ", ".join(f"{option.replace('_', ' ')} {value}" for option, value in shown.items())
