"""Finding the jobs that a new or changed job is to wait for."""

from collections.abc import Callable

from shoal.controller.storage.committer import Committer
from shoal.errors import JobRejected, NotFound
from shoal.lifecycle import Job
from shoal.lifecycle.arrays import unmade_element
from shoal.lifecycle.dependencies import check_dependencies
from shoal.records.arrays import index_of, parse_array
from shoal.records.dependencies import Condition, dependencies_of
from shoal.records.jobs import JobSpec


def awaited_jobs(
    spec: JobSpec, find: Callable[[str], Job], committer: Committer, index: int | None = None
) -> list[Job]:
    """Return the jobs that a spec names, and the elements that correspond to its own.

    `index` is given for a single element. Raises JobRejected for a job that is unknown.
    """
    check_dependencies(spec, is_element=index is not None)
    found: dict[str, Job] = {}
    for each in dependencies_of(spec):
        if each.condition is Condition.NAMESAKES:
            continue
        try:
            other = found[each.job] = find(each.job)
        except NotFound as error:
            flag = each.condition.replace("_", "-")
            raise JobRejected(f"--{flag} names an unknown job: {error}") from None
        if each.condition is Condition.ELEMENT and other.array is not None and spec.array:
            indices = parse_array(spec.array).indices if index is None else (index,)
            found |= {job.id: job for job in _elements(other, indices, committer)}
    return list(found.values())


def _elements(array: Job, indices: tuple[int, ...], committer: Committer) -> list[Job]:
    stored = committer.store.elements(array, indices[0], indices[-1])
    made = {
        index_of(job.id): job for job in (*stored, *committer.cluster.arrays.elements(array.id))
    }
    return [job for index in indices if (job := made.get(index) or unmade_element(array, index))]
