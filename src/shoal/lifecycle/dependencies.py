"""Dependencies: the jobs that wait for others or for a time, and what follows when those change.

A job stores the conditions that it still `awaits`. Each is struck off in the commit that decides
it, so no record of the other job is needed afterwards.
"""

import math
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from shoal.errors import JobRejected
from shoal.lifecycle import workers
from shoal.lifecycle.arrays import Arrays, spec_of
from shoal.lifecycle.effects import Transition
from shoal.lifecycle.job_table import JobTable
from shoal.lifecycle.state import AfterTeardown, Job
from shoal.records.arrays import base_id, element_id, index_of, parse_array
from shoal.records.dependencies import Condition, Dependency, dependencies_of
from shoal.records.jobs import JobSpec, JobState

# An array whose elements wait for those of another makes them all at once.
MAX_ELEMENT_DEPENDENCIES = 10_000
_NAMESAKES = Dependency(Condition.NAMESAKES, "")
_Name = tuple[str, str]  # a job's owner, and its name


class Dependencies:
    """An index of the waiting jobs by what they await, so that a change concerns only those."""

    def __init__(self, table: JobTable, transition: Transition, arrays: Arrays) -> None:
        self._table, self._transition, self._arrays = table, transition, arrays
        self._waiting: dict[str, dict[Dependency, dict[str, Job]]] = {}
        # The unfinished jobs and arrays by name, and the names under which something has changed.
        self._namesakes: dict[_Name, dict[str, Job]] = {}
        self._names: dict[str, _Name] = {}
        self._singletons: dict[_Name, set[str]] = {}  # the jobs that wait for their namesakes
        self._changed_names: dict[_Name, None] = {}

    def add(self, job: Job) -> None:
        """Register a job that is new or restored, with what it awaits."""
        for each in job.awaits:
            if each.job and each.due is None:
                self._waiting.setdefault(each.job, {}).setdefault(each, {})[job.id] = job
        self._file_by_name(job)

    def begin(self, now: float, job: Job, others: Collection[Job]) -> None:
        """Make a job wait for what its spec names, and for nothing that it awaited before.

        `others` are the jobs named, and the elements that correspond to the job's own.
        """
        self._table.at(now)
        asked, known = dependencies_of(job.spec), {other.id for other in others}
        by_element = job.array is not None and any(map(_is_by_element, asked))
        # Where one dependency is enough, each element must have them all to choose from.
        passed = [d for d in asked if _is_by_element(d) or job.spec.needs_one_dependency]
        kept = [each for each in asked if not (by_element and each in passed)]
        self._replace(job, _for_index(kept, index_of(job.id), known))
        for index in spec_of(job).indices if job.array and by_element else ():
            self._arrays.make(now, element_id(job.id, index))
        for element in self._arrays.elements(job.id):
            if element.state is JobState.QUEUED and (by_element or element.awaits or element.unmet):
                own = _for_index(passed, index_of(element.id), known) if by_element else ()
                self._replace(element, own)
        for other in others:
            self._arrays.make(now, other.id)  # or it might end without a record
            self.review(self._table.jobs.get(other.id, other))

    def refuse_cycle(self, job: Job, asked: Iterable[Dependency]) -> None:
        """Raise JobRejected if the job would wait for itself, through any number of others."""
        own = {job.id, base_id(job.id), *(each.id for each in self._arrays.elements(job.id))}
        seen, ahead = set(), [each.job for each in asked]
        while ahead:
            other = ahead.pop()
            if other in own or base_id(other) == job.id:
                raise JobRejected(f"job {job.id} would wait for itself, so nothing was changed.")
            if other not in seen:
                seen.add(other)
                linked = [self._table.jobs.get(each) for each in (other, base_id(other))]
                for each in filter(None, [*linked, *self._arrays.elements(other)]):
                    ahead += [dependency.job for dependency in each.awaits]

    def pass_time(self, job: Job) -> float:
        """Strike off a job's begin time and delays if they are over. Returns when the next is."""
        if job.not_before is None and not job.awaits:
            return math.inf
        now = self._transition.now
        if job.not_before is not None and job.not_before <= now:
            job.not_before = None
            self._transition.touch(job)
        for each in job.awaits:
            if each.due is not None and each.due <= now:
                self._hold(job, each)
        times = [job.not_before, *(each.due for each in job.awaits)]
        return min([time for time in times if time is not None], default=math.inf)

    def review(self, job: Job) -> None:
        """Decide the conditions on a job that has changed, as far as they can be.

        The jobs that this cancels are only marked, so a chain of any length needs no recursion.
        """
        if job.state.is_final and (job.awaits or job.unmet):
            self._forget(job, job.awaits)
            job.unmet = ()
        self._file_by_name(job)
        for dependency, waiting in list(self._waiting.get(job.id, {}).items()):
            if (holds := self._verdict(dependency.condition, job)) is None:
                continue
            for waiter in list(waiting.values()):
                if not holds:
                    self._fail(waiter, dependency, job)
                elif dependency.delay:
                    self._count_down(waiter, dependency, job)
                else:
                    self._hold(waiter, dependency)

    def review_namesakes(self) -> None:
        """Let the first job of a name go on, if it waits for its namesakes and none runs."""
        names, self._changed_names = self._changed_names, {}
        for name in names:
            if name in self._singletons:
                jobs = self._namesakes[name].values()
                first = min(jobs, key=lambda each: each.request.order)
                if all(each is first or each.state is not JobState.RUNNING for each in jobs):
                    self._hold(first, _NAMESAKES)

    def _verdict(self, condition: Condition, job: Job) -> bool | None:
        """Return whether a condition holds for a job: True, False for never, None for not yet."""
        if job.state.is_final:
            if condition in (Condition.END, Condition.START):
                return True
            return (job.state is JobState.SUCCEEDED) != (condition is Condition.FAILURE)
        if condition is Condition.START:
            if job.array is not None:
                return not self._arrays.has_queued(job.id) or None
            return job.state is JobState.RUNNING or None
        needs_success = condition in (Condition.SUCCESS, Condition.ELEMENT)
        is_spoilt = job.array is not None and job.array.ended.keys() - {JobState.SUCCEEDED}
        return False if needs_success and is_spoilt else None

    def _hold(self, waiter: Job, dependency: Dependency) -> None:
        if dependency not in waiter.awaits:
            return
        self._forget(waiter, waiter.awaits if waiter.spec.needs_one_dependency else [dependency])
        if not (waiter.awaits or waiter.unmet or waiter.is_ending or waiter.state.is_final):
            self._transition.record(waiter, "job_dependencies_met")

    def _fail(self, waiter: Job, dependency: Dependency, other: Job) -> None:
        self._forget(waiter, [dependency])
        has_another = waiter.spec.needs_one_dependency and waiter.awaits
        if has_another or waiter.is_ending or waiter.state.is_final:
            return
        cause = f"it waited for {dependency}, and {_outcome(other)}"
        if waiter.spec.waits_if_unmet:
            waiter.unmet += (dependency,)
            self._transition.record(waiter, "job_dependency_unmet", cause)
        else:
            reason = f"cancelled because {cause}"
            workers.tear_down(self._transition, waiter, AfterTeardown.CANCEL, reason)

    def _count_down(self, waiter: Job, dependency: Dependency, other: Job) -> None:
        """Begin the delay that follows a start. That of an array counts from its last element's."""
        now = self._transition.now
        starts = [each.started_at for each in self._arrays.elements(other.id) or [other]]
        since = max([at for at in starts if at is not None], default=other.finished_at or now)
        self._forget(waiter, [dependency])
        waiter.awaits += (replace(dependency, due=min(since, now) + dependency.delay),)

    def _replace(self, job: Job, awaits: tuple[Dependency, ...]) -> None:
        self._forget(job, job.awaits)
        job.awaits, job.unmet = awaits, ()
        self.add(job)

    def _forget(self, job: Job, dependencies: Collection[Dependency]) -> None:
        gone = set(dependencies)
        for each in gone:
            if each.job and each.due is None:
                by_dependency = self._waiting[each.job]
                del by_dependency[each][job.id]
                if not by_dependency[each]:
                    del by_dependency[each]
                if not by_dependency:
                    del self._waiting[each.job]
        job.awaits = tuple(each for each in job.awaits if each not in gone)
        if job.state.is_final:
            self._transition.effects.jobs[job.id] = job
        else:
            self._transition.touch(job)

    def _file_by_name(self, job: Job) -> None:
        """Keep a job under its present name until it ends. An array stands for its elements."""
        name = job.request.user, job.spec.name
        is_filed = self._names.get(job.id) == name and name not in self._singletons
        if job.is_element or (is_filed and not job.awaits and not job.state.is_final):
            return
        if (old := self._names.pop(job.id, None)) is not None:
            del self._namesakes[old][job.id]
            if not self._namesakes[old]:
                del self._namesakes[old]
            if old in self._singletons:
                self._changed_names[old] = None
                self._singletons[old].discard(job.id)
                if not self._singletons[old]:
                    del self._singletons[old]
        if not job.state.is_final:
            self._names[job.id] = name
            self._namesakes.setdefault(name, {})[job.id] = job
            if job.awaits and _NAMESAKES in job.awaits:
                self._singletons.setdefault(name, set()).add(job.id)
                self._changed_names[name] = None


def check_dependencies(spec: JobSpec, *, is_element: bool = False) -> None:
    """Refuse dependencies that cannot be kept for each element of an array."""
    asked = dependencies_of(spec)
    if spec.array is None:
        return
    by_element = sum(map(_is_by_element, asked))
    if spec.after_namesakes and (is_element or (by_element and spec.needs_one_dependency)):
        raise JobRejected("an array waits for its namesakes as a whole, and not by its elements.")
    each = len(asked) if by_element and spec.needs_one_dependency else by_element
    if not is_element and each * len(parse_array(spec.array).indices) > MAX_ELEMENT_DEPENDENCIES:
        raise JobRejected(
            f"an array's elements may have at most {MAX_ELEMENT_DEPENDENCIES} dependencies of "
            "their own in all. Split the array, or wait for the whole of the other."
        )


def _is_by_element(dependency: Dependency) -> bool:
    return dependency.condition is Condition.ELEMENT


def _for_index(
    asked: Iterable[Dependency], index: int | None, known: Collection[str]
) -> tuple[Dependency, ...]:
    """Return the dependencies, each on an array's element with this index if it has one."""

    def narrowed(each: Dependency) -> Dependency:
        is_narrow = _is_by_element(each) and index is not None
        other = element_id(each.job, index or 0)
        return replace(each, job=other) if is_narrow and other in known else each

    return tuple(dict.fromkeys(map(narrowed, asked)))


def _outcome(job: Job) -> str:
    if not job.state.is_final:  # an array
        return "one of its elements did not"
    return "that was cancelled" if job.state is JobState.CANCELLED else f"that {job.state}"
