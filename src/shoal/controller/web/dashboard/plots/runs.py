"""How many workers a job had over time, and when it lost some, as its events tell."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from shoal.controller.web.dashboard.plots.shapes import Mark, MarkKind
from shoal.records.jobs import Event, WorkerId
from shoal.util.step_function import StepFunction
from shoal.util.units import counted

_MARKED: dict[str, MarkKind] = {
    "worker_preempted": "preempted",
    "worker_failed": "failed",
    "worker_lost": "failed",
}
_ENDINGS = {*_MARKED, "worker_succeeded", "worker_stopped"}
_TOGETHER = 1.0  # seconds within which workers that end alike share a mark
MAX_MARKS = 100
_MAX_REASON = 200


class Run(NamedTuple):
    """One attempt of a worker. A start that is not known, or an end to come, is infinite."""

    worker: WorkerId
    start: float
    end: float


def runs_of(events: Sequence[Event], running: Iterable[WorkerId]) -> list[Run]:
    """Return the runs that a job's latest events and its `running` workers show."""
    starts: dict[WorkerId, float] = {}
    ends: dict[WorkerId, float] = {}
    for event in events:
        if event.type == "worker_started":
            starts[event.worker_id] = event.time
        elif event.type in _ENDINGS:
            ends.setdefault(event.worker_id, event.time)  # a lost worker may also succeed
    # Among all of a job's events, an ending with no start is that of a worker that never ran.
    is_cut = bool(events) and events[0].seq > 1
    workers = {*starts, *ends, *running} if is_cut else starts
    return [Run(w, starts.get(w, -math.inf), ends.get(w, math.inf)) for w in workers]


def worker_count(runs: Iterable[Run], since: float) -> StepFunction:
    """Return the number of running workers from `since` on."""
    changes = Counter({since: 0})
    for run in runs:
        changes[max(since, run.start)] += 1
        if run.end < math.inf:
            changes[max(since, run.start, run.end)] -= 1
    times = sorted(changes)
    return StepFunction.of(zip(times, accumulate(changes[t] for t in times), strict=True))


def marks_of(events: Sequence[Event]) -> list[Mark]:
    """Return the preemptions and failures, by time."""
    groups: list[list[Event]] = []
    latest: dict[str, list[Event]] = {}
    for event in events:
        if event.type not in _MARKED:
            continue
        if (group := latest.get(event.type)) is None or event.time - group[0].time > _TOGETHER:
            groups.append(group := [])
            latest[event.type] = group
        group.append(event)
    return [_mark(group) for group in groups]


def _mark(group: list[Event]) -> Mark:
    first = group[0]
    who = f"worker {first.worker}" if len(group) == 1 else counted(len(group), "worker")
    text = f"{who} {first.type.removeprefix('worker_')}"
    reason = f": {first.reason[:_MAX_REASON]}" if first.reason else ""
    return Mark(first.time, _MARKED[first.type], text + reason)
