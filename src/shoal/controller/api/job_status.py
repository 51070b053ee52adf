"""Conversion of a job's internal state into the `JobStatus` that clients receive."""

from shoal.controller.api import arrays
from shoal.controller.api.job_usage import usage_of
from shoal.controller.api.visibility import Visibility
from shoal.controller.unix_time import convert_status
from shoal.lifecycle import Cluster, Job, Worker
from shoal.protocol.api import Amount, ArrayStatus, JobStatus, Leaving, WorkerStatus
from shoal.records.arrays import index_of
from shoal.util import clock


def status_of(
    visible: Visibility,
    cluster: Cluster,
    delay: str,
    array: ArrayStatus | None,
) -> JobStatus:
    """Return a job's status for a client. A `delay`, if there is one, is given as its reason."""
    job, scheduler = visible.job, cluster.scheduler
    spec, request = job.spec, job.request
    held_since = [worker.allocation.since for worker in job.holding.values() if worker.allocation]
    status = JobStatus(
        id=job.id,
        name=visible.name(),
        user=request.user,
        queue=request.queue,
        state=job.state,
        reason=delay or visible.reason(job.reason),
        command=visible.command(),
        mode=spec.mode,
        min_workers=spec.min_workers,
        max_workers=spec.max_workers,
        per_worker=Amount.of(request.resources),
        nodes=request.nodes,
        node_label=request.label,
        priority=request.priority,
        time_limit=request.time_limit,
        on_time_limit=request.on_time_limit,
        grace=None if request.grace is None else scheduler.grace_of(request, request.grace),
        notice_signal=spec.notice_signal,
        resume=spec.resume,
        array=array,
        index=index_of(job.id),
        held=job.is_held and not job.state.is_final,
        waits_for=arrays.awaits(job, cluster),
        unmet=arrays.unmet(job, cluster),
        begins_at=arrays.begins_at(job, cluster),
        is_batch=spec.is_batch,
        annotations=visible.annotations(),
        directory=visible.directory(),
        may_requeue=spec.may_requeue,
        requeues=job.requeues,
        past_runs=job.past_runs,
        is_stopping=job.teardown is not None,
        cause=job.cause,
        cancelled_by=job.cancelled_by,
        exit_code=job.exit.code if job.exit else None,
        exit_signal=job.exit.signal if job.exit else None,
        submitted_at=job.submitted_at,
        started_at=job.started_at,
        first_started_at=job.started_at if job.first_started_at is None else job.first_started_at,
        running_seconds=job.running_seconds(clock.now()),
        finished_at=job.finished_at,
        workers=[_worker_status(visible, worker) for _, worker in sorted(job.workers.items())],
        worker_seconds=job.worker_seconds + sum(max(0.0, clock.now() - at) for at in held_since),
        reservations=[] if job.state.is_final else scheduler.reservations(job.id),
        failure=visible.failure(),
        progress=job.progress,
        stall=job.stall,
        usage=usage_of(job, cluster),
        idle_cancel_at=_idle_cancel_at(job),
        rounds_repeated=job.recovery_stats.repeated,
        workers_over_time=list(job.recovery_stats.sizes),
    )
    return convert_status(status)


def _idle_cancel_at(job: Job) -> float | None:
    warning = None if job.teardown else job.idle_warning
    return None if warning is None else warning.cancel_at + clock.offset()


def _worker_status(visible: Visibility, worker: Worker) -> WorkerStatus:
    leaving = None
    if order := worker.stopping:
        heeds = visible.job.is_heeded_by(worker) or order.notice_signal is not None
        has_notice = heeds and order.noticed_at is not None
        leaving = Leaving(visible.reason(order.reason), order.for_job, order.kill_at, has_notice)
    size = worker.allocation.size if worker.allocation else None
    return WorkerStatus(
        worker=worker.slot,
        node=worker.node,
        pid=worker.pid,
        state=worker.state,
        attempt=worker.attempt,
        starts=worker.starts,
        failures=worker.failures,
        gpus=tuple(map(str, worker.gpus)),
        leaving=leaving,
        whole_node=None if size is None else Amount.of(size),
    )
