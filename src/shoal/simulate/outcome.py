"""Statistics of a replay: waits, utilization and lost work, overall and by queue."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from msgspec import Struct

from shoal.lifecycle import Charge
from shoal.resources import Resources
from shoal.simulate.journal import JobHistory, Journal
from shoal.simulate.scenario import Scenario
from shoal.simulate.traces import Trace
from shoal.simulate.traces.model import ReasonCount


class Figures(Struct, kw_only=True):
    """Statistics for a set of simulated jobs: one queue's, or all of them.

    A job's wait ends at its first start. `utilization` is a fraction of the whole cluster's
    capacity, even for one queue.
    """

    jobs: int
    completed: int
    mean_wait_s: float
    median_wait_s: float
    p95_wait_s: float
    max_wait_s: float
    mean_completion_s: float
    utilization: float
    preemptions: int
    lost_work_s: float
    lost_cpu_hours: float
    lost_gpu_hours: float


class Outcome(Figures, kw_only=True):
    """The result of one replay, as `shoal simulate --json` prints it."""

    name: str
    format: str
    span_s: float  # from the first submission to the last finish
    utilization_of: str
    utilization_by_resource: dict[str, float]
    queues: dict[str, Figures]
    skipped: int
    skipped_rows: list[ReasonCount]
    not_completed: list[ReasonCount]
    assumptions: list[str]
    compared: "Outcome | None" = None


def outcome_of(name: str, trace: Trace, scenario: Scenario, journal: Journal) -> Outcome:
    histories = list(journal.histories.values())
    start, end = period(journal)
    resource = "gpus" if any(history.resources.gpus for history in histories) else "cpus"

    def used(charges: Sequence[Charge]) -> dict[str, float]:
        return _utilization(charges, journal.capacity, end - start)

    of_queue: dict[str, tuple[list[JobHistory], list[Charge]]] = defaultdict(lambda: ([], []))
    for history in histories:
        of_queue[history.queue][0].append(history)
    for charge in journal.charges:
        of_queue[charge.queue][1].append(charge)
    overall, skipped = used(journal.charges), trace.skipped.listed()
    whole = _figures(histories, overall.get(resource, 0.0))
    whole.jobs = sum(job.count for job in trace.jobs)
    return Outcome(
        **{field: getattr(whole, field) for field in Figures.__struct_fields__},
        name=name,
        format=trace.format,
        span_s=end - start,
        utilization_of=resource,
        utilization_by_resource=overall,
        queues={
            queue: _figures(its_histories, used(charges).get(resource, 0.0))
            for queue, (its_histories, charges) in sorted(of_queue.items())
        },
        skipped=sum(entry.count for entry in skipped),
        skipped_rows=skipped,
        not_completed=journal.not_completed.listed(),
        assumptions=[*trace.assumptions, *scenario.assumptions()],
    )


def period(journal: Journal) -> tuple[float, float]:
    """Return the times of a replay's first submission and last job end."""
    histories = journal.histories.values()
    start = min((history.submitted for history in histories), default=0.0)
    return start, max((history.ended or start for history in histories), default=start)


def waits_of(histories: Sequence[JobHistory]) -> list[float]:
    """Return the sorted waits, from submission to first start, of the jobs that started."""
    return sorted(s.started - s.submitted for s in histories if s.started is not None)


def percentile(ordered: Sequence[float], share: float) -> float:
    """Return a percentile of sorted values by nearest rank, so it is always one of them."""
    return ordered[max(0, math.ceil(share * len(ordered)) - 1)]


def _figures(histories: Sequence[JobHistory], utilization: float) -> Figures:
    waits = waits_of(histories) or [0.0]
    times = [s.ended - s.submitted for s in histories if s.is_complete and s.ended is not None]
    return Figures(
        jobs=len(histories),
        completed=len(times),
        mean_wait_s=fmean(waits),
        median_wait_s=percentile(waits, 0.5),
        p95_wait_s=percentile(waits, 0.95),
        max_wait_s=waits[-1],
        mean_completion_s=fmean(times or [0.0]),
        utilization=utilization,
        preemptions=sum(history.preemptions for history in histories),
        lost_work_s=math.fsum(history.lost_seconds for history in histories),
        lost_cpu_hours=math.fsum(s.lost_worker_seconds * s.resources.cpus for s in histories)
        / 3600,
        lost_gpu_hours=math.fsum(s.lost_worker_seconds * s.resources.gpus for s in histories)
        / 3600,
    )


def _utilization(charges: Sequence[Charge], capacity: Resources, span: float) -> dict[str, float]:
    return {
        name: math.fsum((c.end - c.start) * c.held[at] for c in charges)
        / (capacity[at] * span or 1)
        for at, name in enumerate(["cpus", "memory", "gpus"])
        if capacity[at]
    }
