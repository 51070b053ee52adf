"""Queueing a job again after its end, which a job with a stored script allows for a short time.

The database forgets a job's environment when the job ends, since it may hold secrets. So the whole
job is kept here, in memory alone, and a restart of the controller cuts that time short.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Collection

from msgspec.structs import replace

from shoal.lifecycle import jobs
from shoal.lifecycle.arrays import Arrays
from shoal.lifecycle.job_table import JobTable
from shoal.lifecycle.state import Job, MembershipState, NodeLosses
from shoal.records.arrays import base_id
from shoal.records.dependencies import dependencies_of
from shoal.records.jobs import JobState, WorkerState

KEPT_SECONDS = 300.0
_MAX_KEPT = 10_000


class Revival:
    """The jobs that ended lately and may yet be queued again. `restore` registers a job."""

    def __init__(self, table: JobTable, arrays: Arrays, restore: Callable[[Job], None]) -> None:
        self._table, self._arrays, self._restore = table, arrays, restore
        self._kept: OrderedDict[str, Job] = OrderedDict()  # in the order of their ends

    def keep(self, job: Job) -> None:
        """Note a job that has just ended."""
        if not job.spec.script or job.spec.bundle:  # a shipped directory is deleted at once
            return
        # One that never started would now start without waiting for what it depends on.
        if job.workers or job.array or not (dependencies_of(job.spec) or job.not_before):
            self._kept[job.id] = job
            if len(self._kept) > _MAX_KEPT:
                self._kept.popitem(last=False)

    def forget_old(self, now: float) -> None:
        while self.next_expiry() <= now:
            self._kept.popitem(last=False)

    def next_expiry(self) -> float:
        if not self._kept:
            return math.inf
        return (next(iter(self._kept.values())).finished_at or 0.0) + KEPT_SECONDS

    def ended(self, job: Job) -> list[Job]:
        """Return what a requeue would bring back: the job itself, or an array's ended elements."""
        if job.array is None:
            return [self._kept[job.id]] if job.id in self._kept else []
        return [e for e in self._kept.values() if e.is_element and base_id(e.id) == job.id]

    def check(self, now: float, job: Job, groups: Collection[str]) -> None:
        """Raise unless the job's queue would still admit it. `groups` are its owner's."""
        old = job.request
        spec = replace(job.spec, queue=old.queue, node_label=old.label, array=None)
        self._table.at(now).scheduler.admit(job.id, old.order, old.user, spec, groups, True)

    def revive(self, now: float, job: Job, reason: str) -> None:
        """Queue a job that `ended` returned, behind those that wait. Its array comes back too."""
        transition = self._table.at(now)
        if job.is_element:
            if (array := self._kept.get(base_id(job.id))) is not None:
                self._bring_back(now, array, reason)
            self._arrays.take_back(self._table.jobs[base_id(job.id)], job)
        jobs.note_requeue(job, job.finished_at or now)
        for worker in job.workers.values():
            worker.state, worker.last_start = WorkerState.STOPPED, None
            worker.failures = worker.quick_failures = 0
            transition.touch(job, worker)
        job.succeeded, job.vacated = 0, sorted(job.workers)
        job.last_started_at = job.started_at or job.last_started_at
        job.timed_out = job.is_held = False
        job.node_losses = NodeLosses()
        # It keeps no checkpoint, so its script's training begins anew.
        job.group = MembershipState(generation=job.group.generation, broken=job.group.generation)
        self._bring_back(now, job, reason)
        job.turn = transition.scheduler.send_to_back(job.id)

    def _bring_back(self, now: float, job: Job, reason: str) -> None:
        del self._kept[job.id]
        job.state, job.reason, job.not_before = JobState.QUEUED, "", None
        job.started_at = job.finished_at = job.failure = None
        self._restore(job)
        self._table.at(now).record(job, "job_revived", reason)
