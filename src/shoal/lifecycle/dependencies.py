"""Dependencies: the jobs that wait for others, and what follows when those change.

A job stores the conditions that it still `awaits`. Each is struck off in the commit that decides
it, so no record of the other job is needed afterwards.
"""

from collections.abc import Callable

from shoal.lifecycle import workers
from shoal.lifecycle.effects import Transition
from shoal.lifecycle.state import AfterTeardown, Job
from shoal.records.dependencies import Condition, Dependency
from shoal.records.jobs import JobState


def _has_succeeded(job: Job) -> bool | None:
    if job.array is not None and job.array.ended.keys() - {JobState.SUCCEEDED}:
        return False
    return job.state is JobState.SUCCEEDED if job.state.is_final else None


def _has_ended(job: Job) -> bool | None:
    return job.state.is_final or None


def _has_failed(job: Job) -> bool | None:
    return job.state is not JobState.SUCCEEDED if job.state.is_final else None


# Each says whether its condition holds for a job: True, False for never, or None for not yet.
_VERDICTS: dict[Condition, Callable[[Job], bool | None]] = {
    Condition.SUCCESS: _has_succeeded,
    Condition.END: _has_ended,
    Condition.FAILURE: _has_failed,
}


class Dependencies:
    """An index of the waiting jobs by what they await, so that a change concerns only those."""

    def __init__(self, transition: Transition) -> None:
        self._transition = transition
        self._waiting: dict[str, dict[Condition, dict[str, Job]]] = {}

    def add(self, job: Job) -> None:
        for each in job.awaits:
            self._waiting.setdefault(each.job, {}).setdefault(each.condition, {})[job.id] = job

    def review(self, job: Job) -> None:
        """Decide the conditions on a job that has changed, as far as they can be.

        The jobs that this cancels are only marked, so a chain of any length needs no recursion.
        """
        if job.awaits and job.state.is_final:
            for each in job.awaits:
                self._remove(job, each)
            job.awaits = ()
        for condition, waiting in list(self._waiting.get(job.id, {}).items()):
            if (holds := _VERDICTS[condition](job)) is not None:
                for waiter in list(waiting.values()):
                    self._decide(waiter, Dependency(condition, job.id), job, holds)

    def _decide(self, waiter: Job, dependency: Dependency, other: Job, holds: bool) -> None:
        self._remove(waiter, dependency)
        waiter.awaits = tuple(each for each in waiter.awaits if each != dependency)
        self._transition.touch(waiter)
        if waiter.is_ending or waiter.state.is_final:
            return
        if not holds:
            reason = f"cancelled because it waited for {dependency}, and {_outcome(other)}"
            workers.tear_down(self._transition, waiter, AfterTeardown.CANCEL, reason)
        elif not waiter.awaits:
            self._transition.record(waiter, "job_dependencies_met")

    def _remove(self, job: Job, dependency: Dependency) -> None:
        by_condition = self._waiting[dependency.job]
        del by_condition[dependency.condition][job.id]
        if not by_condition[dependency.condition]:
            del by_condition[dependency.condition]
        if not by_condition:
            del self._waiting[dependency.job]


def _outcome(job: Job) -> str:
    if not job.state.is_final:  # an array
        return "one of its elements did not"
    return "that was cancelled" if job.state is JobState.CANCELLED else f"that {job.state}"
