"""What clients are told of an array: its counts, its elements, and why they wait."""

from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from shoal.controller.storage.store import Store
from shoal.lifecycle import Cluster, Job
from shoal.lifecycle.arrays import WINDOW, spec_of, unmade_element, unmade_state
from shoal.protocol.api import ArrayStatus, Element
from shoal.records.arrays import base_id, element_id
from shoal.records.dependencies import Dependency
from shoal.records.jobs import JobState
from shoal.records.scheduling import Why
from shoal.util.units import counted


def summary(array: Job, cluster: Cluster) -> ArrayStatus:
    assert array.array is not None
    assert array.spec.array is not None
    indices, limit = spec_of(array)
    counts = Counter(array.array.ended)
    counts.update(element.state for element in cluster.arrays.elements(array.id))
    counts[unmade_state(array)] += len(indices) - counts.total()
    return ArrayStatus(
        indices=array.spec.array,
        size=len(indices),
        limit=limit,
        counts={state: counts[state] for state in JobState},
        first_failed=array.array.first_failed,
    )


def elements_in_brief(array: Job, store: Store) -> list[Element]:
    states, otherwise = store.element_states(array.id), unmade_state(array)
    return [
        Element(element_id(array.id, index), index, states.get(index, otherwise))
        for index in spec_of(array).indices
    ]


def elements(array: Job, cluster: Cluster, store: Store, skip: int, limit: int) -> list[Job]:
    """Return up to `limit` of an array's elements, made or not, after the first `skip`."""
    if not (indices := spec_of(array).indices[skip : skip + limit]):
        return []
    made = [*store.elements(array, indices[0], indices[-1]), *cluster.arrays.elements(array.id)]
    by_id = {element.id: element for element in made}
    found = (by_id.get(element_id(array.id, i)) or unmade_element(array, i) for i in indices)
    return [element for element in found if element is not None]


def awaits(job: Job, cluster: Cluster) -> tuple[Dependency, ...]:
    """Return a job's open dependencies. Those of an element include its array's."""
    return tuple(each for holder in _with_array(job, cluster) for each in holder.awaits)


def unmet(job: Job, cluster: Cluster) -> tuple[Dependency, ...]:
    """Return the dependencies of a job, or of its array, that can no longer hold."""
    return tuple(each for holder in _with_array(job, cluster) for each in holder.unmet)


def begins_at(job: Job, cluster: Cluster) -> float | None:
    """Return the time before which a job, or its array, does not start."""
    times = [each.not_before for each in _with_array(job, cluster) if each.not_before is not None]
    return max(times, default=None)


def _with_array(job: Job, cluster: Cluster) -> list[Job]:
    is_waiting = job.is_element and job.state is JobState.QUEUED
    array = cluster.jobs.get(base_id(job.id)) if is_waiting else None
    return [job] if array is None else [array, job]


def why(job: Job, cluster: Cluster, explain: Callable[[Job], Why]) -> Why:
    """Explain the state of an array or of an element. `explain` does so for an ordinary job."""
    array = cluster.jobs.get(base_id(job.id))
    is_own_reason = job.state.is_final or job.teardown or job.is_kept_back
    if array is None or is_own_reason or (job.is_element and not job.is_throttled):
        return explain(job)
    if array.is_kept_back:
        return explain(array)
    status = summary(array, cluster)
    running, queued = status.counts[JobState.RUNNING], status.counts[JobState.QUEUED]
    waiting = [each for each in cluster.arrays.elements(array.id) if each.state is JobState.QUEUED]
    first = min(waiting, key=lambda each: (each.is_throttled, each.turn), default=None)
    if status.limit and queued and running >= status.limit:
        most = counted(status.limit, "element")
        return Why(reason="array_limit", message=f"array {array.id} may run {most} at once.")
    if first is None:
        message = f"it is running {counted(running, 'element')}, and none waits."
        return Why(reason="running", message=message)
    if job.is_element:
        most = counted(min(status.limit or WINDOW, WINDOW), "element")
        message = f"earlier elements go first: array {array.id} queues {most} at a time."
        return Why(reason="array_limit", message=message)
    found = explain(first)
    return replace(found, message=f"its next element is {first.id}, and {found.message}")
