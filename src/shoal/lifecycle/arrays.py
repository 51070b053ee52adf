"""Job arrays: a job that runs nothing itself, and makes its elements as there is room for them.

An element is an ordinary job that shares its array's spec. Only a window of them exists at a time,
so that an array of any size costs the scheduler and the database little.
"""

from bisect import bisect_left
from dataclasses import dataclass, field

from msgspec.structs import replace

from shoal.lifecycle import workers
from shoal.lifecycle.effects import Transition
from shoal.lifecycle.job_table import JobTable
from shoal.lifecycle.state import AfterTeardown, ArrayState, Job
from shoal.records.arrays import ArraySpec, base_id, element_id, index_of, parse_array
from shoal.records.jobs import JobState
from shoal.util.units import counted

WINDOW = 128  # the most elements of one array that wait in the scheduler


@dataclass
class _Array:
    """An unfinished array, with its elements that have been made and have not ended."""

    job: Job
    state: ArrayState
    spec: ArraySpec
    elements: dict[str, Job] = field(default_factory=dict)
    throttled: set[str] = field(default_factory=set)
    ready: set[str] = field(default_factory=set)  # throttled, and kept back by nothing else
    queued: set[str] = field(default_factory=set)  # not throttled, and waiting for resources

    @property
    def unmade(self) -> int:
        return len(self.spec.indices) - self.state.next - len(self.state.early)

    @property
    def excess(self) -> int:
        """By how many its elements that run, or are in the scheduler, exceed its limit."""
        active, limit = len(self.elements) - len(self.throttled), self.spec.limit
        return 0 if limit is None else max(0, active - limit)

    def has_room(self) -> bool:
        """Return whether one more element may go to the scheduler."""
        active, limit = len(self.elements) - len(self.throttled), self.spec.limit
        return len(self.queued) < WINDOW and (limit is None or active < limit)


class Arrays:
    """The unfinished arrays. Each lets its elements through to the scheduler in order."""

    def __init__(self, table: JobTable, transition: Transition) -> None:
        self._table, self._transition = table, transition
        self._arrays: dict[str, _Array] = {}

    def add(self, job: Job) -> None:
        """Register a new or a restored job that is an array or an element. Arrays come first."""
        if job.array is not None:
            self._arrays[job.id] = _Array(job, job.array, spec_of(job))
            self._transition.scheduler.count_as(job.id, self._arrays[job.id].unmade)
            return
        array = self._arrays[base_id(job.id)]
        array.elements[job.id] = job
        job.is_throttled = job.state is JobState.QUEUED  # until its array lets it through again
        self._index(array, job)

    def elements(self, array_id: str) -> list[Job]:
        """Return an array's elements that have been made and have not ended; for other ids none."""
        array = self._arrays.get(array_id)
        return list(array.elements.values()) if array else []

    def make(self, now: float, job_id: str) -> None:
        """Make an element ahead of its turn, so that it can be changed. Other ids are ignored."""
        array, index = self._arrays.get(base_id(job_id)), index_of(job_id)
        if array is None or index is None or array.state.is_dropped:
            return
        position = _position(array.spec, index)
        if position is None or position < array.state.next or position in array.state.early:
            return
        array.state.early.add(position)
        self._table.at(now)
        self._make(array, position, is_throttled=True)

    def has_unmade(self, array_id: str) -> bool:
        array = self._arrays[array_id]
        return bool(array.unmade) and not array.state.is_dropped

    def has_queued(self, array_id: str) -> bool:
        """Return whether any of an array's elements, made or not, is yet to start."""
        array = self._arrays[array_id]
        return bool(array.throttled or array.queued) or self.has_unmade(array_id)

    def take_back(self, array: Job, element: Job) -> None:
        """Stop counting an element as ended, since it is queued again."""
        assert array.array is not None
        state = array.array
        state.ended[element.state] -= 1
        if not state.ended[element.state]:
            del state.ended[element.state]
        array.worker_seconds -= element.worker_seconds
        array.use -= element.use
        if state.first_failed == element.id:
            state.first_failed = array.failure = None
        if state.is_dropped:  # or the array could now succeed without them
            self.cancel_unmade(self._transition.now, array.id)
        self._transition.touch(array)

    def cancel_unmade(self, now: float, array_id: str) -> None:
        """Cancel the elements that have not been made, and let the others go on."""
        array = self._arrays[array_id]
        state = array.state
        if cancelled := state.ended.get(JobState.CANCELLED, 0) + array.unmade:
            state.ended[JobState.CANCELLED] = cancelled
        state.next, state.early, state.is_dropped = len(array.spec.indices), set(), True
        self._table.at(now).touch(array.job)

    def element_changed(self, element: Job) -> None:
        """Count an element that has just been settled, and have its array look for more room."""
        array = self._arrays.get(base_id(element.id))
        if array is None or element.id not in array.elements:
            return
        if element.state is JobState.QUEUED and element.is_kept_back:
            element.is_throttled = True  # it leaves its place to the next element
        has_changed = self._index(array, element)
        if element.state.is_final:
            del array.elements[element.id]
            self._count_ended(array, element)
        elif element.state is JobState.RUNNING and array.job.state is JobState.QUEUED:
            array.job.state, array.job.started_at = JobState.RUNNING, element.started_at
        elif not has_changed and not element.is_throttled:
            return
        self._transition.touch(array.job)

    def settle(self, job: Job) -> None:
        """Let an array's next elements through, pass on its cancel, or end it."""
        if (array := self._arrays.get(job.id)) is None:
            return
        array.spec = spec_of(job)  # an update may have changed its limit
        if job.is_ending:
            self._drop(array)
        else:
            job.teardown = None  # it has no workers to restart
            self._let_through(array)
        left = 0 if array.state.is_dropped else array.unmade
        # Its elements that exist count for themselves.
        self._transition.scheduler.count_as(job.id, left)
        if not array.elements and not left:
            self._finish(array)

    def _let_through(self, array: _Array) -> None:
        state = array.state
        is_waiting = array.job.awaits or array.job.unmet or array.job.not_before is not None
        # An update may have given it something to wait for, or a lower limit.
        if is_waiting or array.excess:
            latest_first = sorted(array.queued, key=_index_in_id, reverse=True)
            for job_id in latest_first[: None if is_waiting else array.excess]:
                self._throttle(array, array.elements[job_id], True)
            return
        # A hold of an array holds each of its elements, and they can be released one by one.
        is_held = array.job.is_held
        for job_id in sorted(array.ready, key=_index_in_id) if array.has_room() else ():
            is_early = not is_held and _position(array.spec, _index_in_id(job_id)) in state.early
            if is_early or not array.has_room():
                break
            self._unthrottle(array, array.elements[job_id])
        while not is_held and state.next < len(array.spec.indices) and array.has_room():
            position = state.next
            state.next += 1
            self._transition.effects.jobs[array.job.id] = array.job
            if position not in state.early:
                self._make(array, position, is_throttled=False)
                continue
            state.early.remove(position)
            job_id = element_id(array.job.id, array.spec.indices[position])
            if job_id in array.throttled:
                self._unthrottle(array, array.elements[job_id])

    def _unthrottle(self, array: _Array, element: Job) -> None:
        if array.has_room() and not element.is_kept_back:
            self._throttle(array, element, False)

    def _throttle(self, array: _Array, element: Job, is_throttled: bool) -> None:
        element.is_throttled = is_throttled
        self._index(array, element)
        self._transition.unsettled[element.id] = element

    def _make(self, array: _Array, position: int, *, is_throttled: bool) -> None:
        element = _element_at(array.job, array.spec, position)
        element.is_throttled = is_throttled
        self._transition.scheduler.add_job(element.request, element.turn)
        self._table.jobs[element.id] = array.elements[element.id] = element
        self._index(array, element)
        self._transition.record(element, "job_submitted")
        self._transition.touch(array.job)

    def _index(self, array: _Array, element: Job) -> bool:
        """File an element as throttled, as queued or as neither, and return whether that is new."""
        waits, before = element.state is JobState.QUEUED, (len(array.throttled), len(array.queued))
        array.throttled.discard(element.id)
        array.ready.discard(element.id)
        array.queued.discard(element.id)
        if waits and element.is_throttled and not element.is_kept_back:
            array.ready.add(element.id)
        if waits:
            (array.throttled if element.is_throttled else array.queued).add(element.id)
        return before != (len(array.throttled), len(array.queued))

    def _count_ended(self, array: _Array, element: Job) -> None:
        state = array.state
        state.ended[element.state] = state.ended.get(element.state, 0) + 1
        array.job.worker_seconds += element.worker_seconds
        array.job.use += element.use
        array.job.peak_memory = max(array.job.peak_memory, element.peak_memory)
        if element.state is JobState.FAILED and state.first_failed is None:
            state.first_failed, array.job.failure = element.id, element.failure

    def _drop(self, array: _Array) -> None:
        """Cancel an array's elements. Those that were never made end without a record."""
        if array.job.teardown is None:
            return
        array.state.is_dropped = True
        self._transition.effects.jobs[array.job.id] = array.job
        for element in array.elements.values():
            if not element.is_ending:
                reason = array.job.teardown.reason
                workers.tear_down(self._transition, element, AfterTeardown.CANCEL, reason)

    def _finish(self, array: _Array) -> None:
        job, ended = array.job, array.state.ended
        size = counted(len(array.spec.indices), "element")
        if job.teardown is not None:
            job.state, job.reason = JobState.CANCELLED, job.teardown.reason
        elif failed := ended.get(JobState.FAILED):
            job.state = JobState.FAILED
            job.reason = f"{failed} of its {size} failed"
            if array.state.first_failed:  # unless that one has run again
                job.reason += f", first {array.state.first_failed}"
        elif cancelled := ended.get(JobState.CANCELLED):
            job.state, job.reason = JobState.CANCELLED, f"cancelled in {cancelled} of its {size}"
        else:
            job.state, job.reason = JobState.SUCCEEDED, ""
        job.end_run(self._transition.now)
        job.teardown, job.finished_at = None, self._transition.now
        del self._arrays[job.id]
        self._transition.scheduler.remove_job(job.id)
        self._transition.record(job, f"job_{job.state}", job.reason)


def spec_of(array: Job) -> ArraySpec:
    assert array.spec.array is not None
    spec = parse_array(array.spec.array)
    return spec._replace(limit=1) if array.spec.after_namesakes else spec  # they share a name


def unmade_element(array: Job, index: int) -> Job | None:
    """Return an element as it is shown until it is made, or None if the array has no such index."""
    spec = spec_of(array)
    if (position := _position(spec, index)) is None:
        return None
    element = _element_at(array, spec, position)
    element.is_throttled, element.state = True, unmade_state(array)
    if element.state.is_final:
        element.reason = array.teardown.reason if array.teardown else array.reason or "cancelled"
        element.finished_at = array.finished_at or array.submitted_at
    return element


def unmade_state(array: Job) -> JobState:
    return JobState.CANCELLED if array.array and array.array.is_dropped else JobState.QUEUED


def _index_in_id(element: str) -> int:
    return int(element.partition("_")[2])


def _element_at(array: Job, spec: ArraySpec, position: int) -> Job:
    request = replace(array.request, job=element_id(array.id, spec.indices[position]))
    # Every element has its array's turn, just ahead of the turns of jobs that gave way to it.
    turn = request.order, position - len(spec.indices)
    element = Job(
        spec=array.spec,
        request=request,
        submitted_at=array.submitted_at,
        turn=turn,
        had_variables=array.had_variables,
        is_held=array.is_held,
    )
    element.changes = array.changes  # set afterwards, since the shared spec has them already
    return element


def _position(spec: ArraySpec, index: int) -> int | None:
    position = bisect_left(spec.indices, index)
    return position if spec.indices[position : position + 1] == (index,) else None
