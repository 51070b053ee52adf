"""Jobs, nodes and queues, laid out for people."""

import shlex
import time
from collections.abc import Sequence

from shoal.cli.tables import clock, percent, print_table
from shoal.cli.terminal import plain
from shoal.protocol.api import JobStatus, NodeStatus, QueueShare, WorkerStatus
from shoal.records.jobs import Event, Progress, WorkerState
from shoal.records.scheduling import Why
from shoal.resources import counted, format_duration, format_size

_SIZES_SHOWN = 10


def print_jobs(jobs: Sequence[JobStatus]) -> None:
    print_table(
        ["job", "user", "queue", "state", "workers", "time", "name"],
        [(j.id, j.user, j.queue, j.state, _workers(j), _elapsed(j), j.name) for j in jobs],
    )


def print_status(job: JobStatus, why: Why | None) -> None:
    kept = ", ".join(f"{counted(r.workers, 'worker')} on {r.node}" for r in job.reservations)
    facts = {
        "job": f"{job.id} ({job.name})",
        "state": f"{job.state}: {job.reason}" if job.reason else job.state,
        "waiting": why and why.message,
        "reserved": kept and f"room for {kept}",
        "user": job.user,
        "queue": job.queue,
        "priority": job.priority,
        "label": job.node_label,
        "command": job.command and shlex.join(job.command),
        "workers": f"{_workers(job)} {job.mode}, each with {job.per_worker}",
        "time limit": job.time_limit and format_duration(job.time_limit),
        "submitted": clock(job.submitted_at),
        "started": job.started_at and clock(job.started_at),
        "ended": job.finished_at and clock(job.finished_at),
        "rounds": job.progress and f"{_rounds(job.progress)}, {job.rounds_repeated} repeated",
        "at work": _sizes(job),
    }
    print_table([], [fact for fact in facts.items() if fact[1]])
    if job.workers:
        print()
        print_table(
            ["worker", "node", "pid", "state", "restarts", "note"],
            [(w.worker, w.node, w.pid, w.state, w.attempt, _note(w)) for w in job.workers],
        )


def print_why(why: Why) -> None:
    print(plain(why.message[:1].upper() + why.message[1:]))
    if why.jobs_ahead:
        print(f"Jobs ahead of it: {', '.join(why.jobs_ahead)}")
    if why.estimated_start is not None:
        wait = format_duration(max(0, round(why.estimated_start - time.time())))
        print(f"Estimated start, by time limits: {clock(why.estimated_start)}, in {wait}")


def print_events(events: Sequence[Event]) -> None:
    print_table(
        ["time", "event", "worker", "attempt", "node", "reason"],
        [(clock(e.time), e.type, e.worker, e.attempt, e.node, e.reason) for e in events],
    )


def print_nodes(nodes: Sequence[NodeStatus]) -> None:
    rows = [
        (
            node.name,
            f"{node.state},draining" if node.draining else node.state,
            node.label,
            f"{node.held.cpus:g}/{node.capacity.cpus:g}",
            f"{format_size(node.held.memory)}/{format_size(node.capacity.memory)}",
            f"{node.held.gpus}/{node.capacity.gpus}",
        )
        for node in nodes
    ]
    print_table(["node", "state", "label", "cpus", "memory", "gpus"], rows)


def print_queues(queues: Sequence[QueueShare], *, with_use: bool) -> None:
    header = ["queue", "state", "guaranteed", "maximum", "used", "running", "waiting"]
    rows = [
        [
            queue.name,
            "stopped" if queue.stopped else "open",
            *map(percent, (queue.guaranteed, queue.maximum, queue.used)),
            queue.running_jobs,
            queue.waiting_jobs,
        ]
        for queue in queues
    ]
    columns = slice(None if with_use else header.index("used"))
    print_table(header[columns], [row[columns] for row in rows])


def _workers(job: JobStatus) -> str:
    low, high = job.min_workers, job.max_workers
    size = str(high) if low == high else f"{low}:{high}"
    running = sum(worker.state is WorkerState.RUNNING for worker in job.workers)
    return size if job.state.is_final else f"{running}/{size}"


def _elapsed(job: JobStatus) -> str:
    """How long it has run, or else waited."""
    start = job.started_at or job.submitted_at
    return format_duration(max(0, round((job.finished_at or time.time()) - start)))


def _rounds(progress: Progress) -> str:
    limit = f" of {progress.iterations}" if progress.iterations else ""
    call = f" in call {progress.call}" if progress.call else ""
    return f"{progress.rounds}{limit} done{call}"


def _sizes(job: JobStatus) -> str:
    """As in "4 for 2m, then 2 for 10s"."""
    sizes = job.workers_over_time[-_SIZES_SHOWN:]
    ends = [size.time for size in sizes[1:]] + [job.finished_at or time.time()]
    spans = zip(sizes, ends, strict=False)
    return ", then ".join(f"{s.workers} for {format_duration(end - s.time)}" for s, end in spans)


def _note(worker: WorkerStatus) -> str:
    if (leaving := worker.leaving) is None:
        return f"GPU {','.join(worker.gpus)}" if worker.gpus else ""
    left = format_duration(max(0, round(leaving.kill_at - time.time())))
    cause = f"marked as a victim for job {leaving.for_job}" if leaving.for_job else leaving.reason
    return f"{cause}; it is killed in {left} unless it has left"
