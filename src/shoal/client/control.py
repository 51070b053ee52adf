"""The methods of `shoal.Client` that change submitted jobs."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from shoal.errors import InvalidArgument
from shoal.protocol.control import MAX_NAMED_JOBS, Cancelled, Named, Selection, Update
from shoal.records.control import Changes
from shoal.util.units import parse_duration

JobIds = str | int | Iterable[str | int]


class ControlMethods:
    """The part of `Client` that changes jobs. A `job` may be an array, an element or a list."""

    _call: Callable[..., Any]

    def cancel(
        self,
        job: JobIds = (),
        *more: str | int,
        mine: bool = False,
        name: str | None = None,
        queue: str | None = None,
        state: str | None = None,
    ) -> Cancelled | None:
        """Tell the workers of the jobs that match to stop. `wait` returns when they have.

        With a filter, return the ids of the jobs that it found.
        """
        done = self._cancel(_ids(job, more), mine, name, queue, state)
        # Without a filter the result is None, as it was in 0.1.0.
        return done if mine or (name, queue, state) != (None, None, None) else None

    def _cancel(
        self, jobs: JobIds, mine: bool, name: str | None, queue: str | None, state: str | None
    ) -> Cancelled:
        known: Any = state and state.lower()  # the controller checks it
        wanted = Selection(jobs=_ids(jobs, ()), mine=mine, name=name, queue=queue, state=known)
        done: Cancelled = self._call("POST", "/jobs/cancel", Cancelled, body=wanted)
        return done

    def hold(self, job: JobIds, *more: str | int) -> None:
        """Keep jobs from starting until they are released. One that runs goes on."""
        self._call("POST", "/jobs/hold", None, body=Named(_ids(job, more)))

    def release(self, job: JobIds, *more: str | int) -> None:
        """Let held jobs start."""
        self._call("POST", "/jobs/release", None, body=Named(_ids(job, more)))

    def requeue(self, job: JobIds, *more: str | int) -> None:
        """Stop running jobs with notice, and queue them again. This spends no restart."""
        self._call("POST", "/jobs/requeue", None, body=Named(_ids(job, more)))

    def update(
        self,
        job: str | int,
        *,
        priority: int | None = None,
        time_limit: float | str | None = None,
        queue: str | None = None,
        name: str | None = None,
    ) -> None:
        """Change the options that are given, under the same rules as a submission."""
        seconds = parse_duration(time_limit) if isinstance(time_limit, str) else time_limit
        if seconds is not None and not 0 < seconds < math.inf:  # JSON would lose an infinity
            raise InvalidArgument("--time-limit must be a time above zero, such as 4h.")
        changes = Changes(priority=priority, time_limit=seconds, queue=queue, name=name)
        self._call("POST", "/jobs/update", None, body=Update(str(job), changes))


def _ids(job: JobIds, more: Iterable[str | int]) -> list[str]:
    # Anything but a collection is one id, such as an integer of NumPy's.
    first = job if isinstance(job, Iterable) and not isinstance(job, str) else [job]
    ids = [str(each) for each in (*first, *more)]
    if len(ids) > MAX_NAMED_JOBS:
        raise InvalidArgument(f"name at most {MAX_NAMED_JOBS} jobs at once, not {len(ids)}.")
    return ids
