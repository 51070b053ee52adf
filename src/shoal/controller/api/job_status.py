"""Conversion of a job's internal state into the `JobStatus` that clients receive."""

import os

from msgspec.structs import replace

from shoal.controller.unix_time import convert_status
from shoal.lifecycle import Job, Worker
from shoal.protocol.api import Amount, JobStatus, Leaving, WorkerStatus
from shoal.scheduler import Scheduler
from shoal.util import clock


def status_of(job: Job, scheduler: Scheduler, *, in_full: bool) -> JobStatus:
    """Return a job's status for a client.

    Unless `in_full`, the command and the output are left out, since they may contain secrets.
    """
    spec, request, failure = job.spec, job.request, job.failure
    held_since = [worker.allocation.since for worker in job.holding.values() if worker.allocation]
    status = JobStatus(
        id=job.id,
        name=spec.name or os.path.basename(spec.command[0]),
        user=request.user,
        queue=request.queue,
        state=job.state,
        reason=job.reason,
        command=spec.command if in_full else None,
        mode=spec.mode,
        min_workers=spec.min_workers,
        max_workers=spec.max_workers,
        per_worker=Amount.of(spec.resources),
        node_label=request.label,
        priority=request.priority,
        time_limit=request.time_limit,
        submitted_at=job.submitted_at,
        started_at=job.started_at,
        finished_at=job.finished_at,
        workers=[_worker_status(worker) for _, worker in sorted(job.workers.items())],
        worker_seconds=job.worker_seconds + sum(max(0.0, clock.now() - at) for at in held_since),
        reservations=[] if job.state.is_final else scheduler.reservations(job.id),
        failure=failure if in_full or failure is None else replace(failure, output=""),
        progress=job.progress,
        stall=job.stall,
        rounds_repeated=job.recovery_stats.repeated,
        workers_over_time=list(job.recovery_stats.sizes),
    )
    return convert_status(status)


def _worker_status(worker: Worker) -> WorkerStatus:
    order = worker.stopping
    return WorkerStatus(
        worker=worker.slot,
        node=worker.node,
        pid=worker.pid,
        state=worker.state,
        attempt=worker.attempt,
        starts=worker.starts,
        failures=worker.failures,
        gpus=tuple(map(str, worker.gpus)),
        leaving=Leaving(order.reason, order.for_job, order.kill_at) if order else None,
    )
