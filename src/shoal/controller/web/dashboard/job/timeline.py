"""The timeline on a job's page: one row for its time in the queue, and one for each worker."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from shoal.protocol.api import JobStatus
from shoal.records.jobs import Event, WorkerState
from shoal.util.units import format_duration

_MAX_WORKERS = 64


class TimeSpan(NamedTuple):
    """One bar of a timeline: a wait in the queue, or one run of a worker.

    `start` and `end` are fractions of the timeline's length.
    """

    start: float
    end: float
    kind: str
    outcome: str  # how a worker's run ended, if it has
    caption: str


class TimelineRow(NamedTuple):
    """One named row of a timeline: the job's waits, or one worker's runs."""

    name: str
    spans: list[TimeSpan]


class Timeline(NamedTuple):
    """A job's whole timeline. `is_cut` means that early events or some workers are left out."""

    start: float
    seconds: float
    rows: list[TimelineRow]
    is_cut: bool


def timeline_of(job: JobStatus, events: Sequence[Event], now: float) -> Timeline:
    """Build a job's timeline from its most recent events.

    A run that began before the first of `events` is drawn from the left edge.
    """
    start = events[0].time if events else job.submitted_at
    end = max(job.finished_at or now, start + 0.001)
    has_all_events = not events or events[0].seq == 1
    since: dict[int | None, float] = {}  # by slot, and under None for the job's wait
    spans: dict[int | None, list[TimeSpan]] = defaultdict(list)

    def close(slot: int | None, at: float, outcome: str = "", reason: str | None = None) -> None:
        began = since.pop(slot, at if has_all_events or slot in spans else start)
        caption = f"{'waited' if slot is None else 'ran'} for {format_duration(max(0, at - began))}"
        caption += f", and {reason or outcome}" if outcome else ""
        positions = (max(0.0, min(1.0, (time - start) / (end - start))) for time in (began, at))
        kind = "queued" if slot is None else "running"
        spans[slot].append(TimeSpan(next(positions), next(positions), kind, outcome, caption))

    for event in events:
        what = event.type.partition("_")[2]
        if None in since:
            close(None, event.time)
        if what in ("submitted", "requeued", "started"):
            since[event.worker] = event.time
        elif event.worker is not None:
            close(event.worker, event.time, what, event.reason)
    running = [worker.worker for worker in job.workers if worker.state is WorkerState.RUNNING]
    for slot in {*since, *(slot for slot in running if slot not in spans)}:
        close(slot, end)
    slots = sorted(slot for slot in spans if slot is not None)
    rows = [TimelineRow(f"worker {slot}", spans[slot]) for slot in slots[:_MAX_WORKERS]]
    is_cut = not has_all_events or len(slots) > _MAX_WORKERS
    return Timeline(start, end - start, [TimelineRow("in queue", spans[None]), *rows], is_cut)
