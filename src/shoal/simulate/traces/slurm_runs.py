"""Joining the records that `sacct` lists for one job: one for each requeue, and for each resize."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from shoal.simulate.traces.model import Trace, TraceJob, Unusable

NOT_ENDED = Unusable("it had not ended")
_EARLIER_RECORD = Unusable("it is another record of a job that counts once")

_RESIZED = ("RESIZING", "RS")
_REQUEUED = ("REQUEUED", "RQ", "REQUEUE_HOLD", "RH", "REQUEUE_FED", "RF", "SPECIAL_EXIT", "SE")
# Slurm may run a job again after a record in one of these states, or in one that is not given.
_MAY_GO_ON = (*_RESIZED, *_REQUEUED, "PREEMPTED", "PR", "NODE_FAIL", "NF", "BOOT_FAIL", "BF", "")
# A requeue sets the submit time anew. One that is this long after the last run is another job's.
_LONGEST_GAP = 86_400.0
_LONGEST_WAIT = 7 * 86_400.0  # assumed, if the run's start and end are not given


class Run(NamedTuple):
    """One record of a job. `outcome` is the record as a job, or the reason that it is none."""

    submit: float
    line: int
    end: float | None
    state: str
    user: str
    outcome: TraceJob | Unusable


def add_runs(trace: Trace, runs: Iterable[Run]) -> None:
    """Add the records that share one id to `trace`. They are several jobs if the id was reused."""
    for of_one_job in _by_job(sorted(runs, key=_order)):
        counted, outcome = _joined(of_one_job)
        for run in of_one_job:
            trace.add(run.line, outcome if run is counted else _EARLIER_RECORD)


def _order(run: Run) -> tuple[float, bool, bool, int]:
    """Return a key that sorts a job's records by time, with the one that ends it last."""
    return run.submit, run.outcome is not NOT_ENDED, run.state not in _MAY_GO_ON, run.line


def _by_job(runs: list[Run]) -> Iterator[list[Run]]:
    start = 0
    for index in range(1, len(runs)):
        if not _continues(runs[index - 1], runs[index]):
            yield runs[start:index]
            start = index
    yield runs[start:]


def _continues(earlier: Run, later: Run) -> bool:
    if earlier.user != later.user:
        return False
    if earlier.submit == later.submit:  # as where two exports overlap
        return True
    end = earlier.end or earlier.submit + _LONGEST_WAIT + _duration(earlier)
    return earlier.state in _MAY_GO_ON and later.submit <= end + _LONGEST_GAP


def _joined(runs: list[Run]) -> tuple[Run, TraceJob | Unusable]:
    """Return the record that stands for a job, and the job or the reason that it is skipped.

    The job is submitted when it first was, and needs the time of its last run, since a requeue
    starts it over. A run that was resized has the time of all its parts, and the longest's size.
    """
    last = runs[-1]
    if last.state in (*_RESIZED, *_REQUEUED) or last.outcome is NOT_ENDED:
        return last, NOT_ENDED
    ran = [run for run in dict.fromkeys(r._replace(line=0) for r in runs) if _duration(run)]
    if not ran:
        return last, last.outcome
    parts = [ran.pop()]
    while ran and ran[-1].state in _RESIZED:
        parts.append(ran.pop())
    longest = max(parts, key=_duration).outcome
    assert isinstance(longest, TraceJob)
    return last, replace(longest, submit=runs[0].submit, duration=sum(map(_duration, parts)))


def _duration(run: Run) -> float:
    return run.outcome.duration if isinstance(run.outcome, TraceJob) else 0.0
