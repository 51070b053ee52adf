"""Printing jobs, events and nodes as text tables."""

from collections.abc import Sequence

from shoal.cli.tables import print_table
from shoal.cli.terminal import escape_controls
from shoal.display.descriptions import (
    clock,
    elapsed,
    element_counts,
    failure_note,
    job_details,
    percent,
    sentence,
    until,
    worker_counts,
    worker_note,
)
from shoal.display.metrics import metric_rows
from shoal.display.nodes import node_states
from shoal.display.terminal_text import as_on_terminal
from shoal.protocol.api import JobStatus, NodeStatus
from shoal.records.arrays import format_array
from shoal.records.jobs import Event, JobState
from shoal.records.scheduling import Why
from shoal.util.units import format_size

_NODES_NAMED = 5


def print_jobs(jobs: Sequence[JobStatus]) -> None:
    print_table(
        ["job", "user", "queue", "state", "workers", "time", "name"],
        [(j.id, j.user, j.queue, j.state, worker_counts(j), elapsed(j), _name(j)) for j in jobs],
    )


def _name(job: JobStatus) -> str:
    note = element_counts(job) or failure_note(job)
    return f"{job.name} [{note}]" if note else job.name


def print_status(job: JobStatus, why: Why | None) -> None:
    facts = {
        "job": f"{job.id} ({job.name})",
        "state": f"{job.state}: {job.reason}" if job.reason else job.state,
        "waiting": why and why.message.rstrip(".") != job.reason and why.message,
        "failure": failure_note(job),
        **job_details(job),
    }
    print_table([], [fact for fact in facts.items() if fact[1]])
    if job.failure and job.failure.output and not job.state.is_final:
        print(f"\nThe last output of the {'element' if job.array else 'worker'} that failed:")
        for line in as_on_terminal(job.failure.output).splitlines():
            print(f"  {escape_controls(line)}")
    if job.metrics:
        print()
        print_table(["metric", "latest"], metric_rows(job.metrics))
    if job.elements:
        print()
        by_state = {s: [e.index for e in job.elements if e.state is s] for s in JobState}
        rows = [(state, format_array(found)) for state, found in by_state.items() if found]
        print_table(["state", "indices"], rows)
    if job.workers:
        print()
        print_table(
            ["worker", "node", "pid", "state", "restarts", "note"],
            [(w.worker, w.node, w.pid, w.state, w.attempt, worker_note(w)) for w in job.workers],
        )


def print_why(why: Why) -> None:
    print(escape_controls(sentence(why.message)))
    if why.jobs_ahead:
        print(f"Jobs ahead of it: {', '.join(why.jobs_ahead)}")
    if why.estimated_start is not None:
        wait = until(why.estimated_start)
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
            ",".join(node_states(node)),
            node.label,
            f"{node.held.cpus:g}/{node.capacity.cpus:g}",
            f"{format_size(node.held.memory)}/{format_size(node.capacity.memory)}",
            f"{node.held.gpus}/{node.capacity.gpus}",
            node.limits.method,
        )
        for node in nodes
    ]
    print_table(["node", "state", "label", "cpus", "memory", "gpus", "limits"], rows)
    by_reason: dict[str, list[str]] = {}
    for node in nodes:
        if node.drain_reason:
            by_reason.setdefault(node.drain_reason, []).append(node.name)
        if node.limits.reason:
            by_reason.setdefault(node.limits.reason, []).append(node.name)
    for reason, names in by_reason.items():
        rest = f" and {len(names) - _NODES_NAMED} more" if len(names) > _NODES_NAMED else ""
        print(escape_controls(f"{', '.join(names[:_NODES_NAMED])}{rest}: {reason}"))
    _print_gpus(nodes)


def _print_gpus(nodes: Sequence[NodeStatus]) -> None:
    """Print the GPUs that NVML has measured, if there are any."""
    rows = [
        (
            node.name,
            gpu.name,
            gpu.job,
            None if gpu.busy is None else percent(gpu.busy),
            f"{format_size(gpu.memory_bytes or 0)}/{format_size(gpu.total_memory_bytes)}"
            if gpu.total_memory_bytes
            else None,
        )
        for node in nodes
        if any(gpu.busy is not None or gpu.total_memory_bytes for gpu in node.gpus)
        for gpu in node.gpus
    ]
    if rows:
        print()
        print_table(["node", "gpu", "job", "busy", "memory"], rows)
