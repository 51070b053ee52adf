"""The spec with which a job is submitted again: what is kept of it, and what its owner sends."""

from msgspec.structs import replace

from shoal.controller.storage.bundles import BundleStore
from shoal.controller.storage.store import Store
from shoal.errors import JobRejected
from shoal.lifecycle import Job
from shoal.lifecycle.arrays import spec_of
from shoal.protocol.api import Rerun
from shoal.records.arrays import format_array, index_of
from shoal.records.dependencies import Dependency, as_fields
from shoal.records.jobs import JobSpec, JobState


def spec_to_rerun(
    job: Job, awaits: tuple[Dependency, ...], asked: Rerun, store: Store, bundles: BundleStore
) -> tuple[JobSpec, list[str]]:
    """Return the spec, and warnings of what it lacks. Raises JobRejected if it could not work."""
    if job.spec.is_interactive:
        raise JobRejected(f"job {job.id} was a shell. Open another with `shoal shell`.")
    spec, array, warnings = job.spec, _indices(job, asked.failed, store), []
    if spec.bundle and not asked.bundle and not bundles.renew(job.id, spec.bundle):
        raise JobRejected(
            f"the directory that job {job.id} shipped is gone, since the job has ended. "
            "Give it again with --ship DIR."
        )
    if job.had_variables and not spec.explicit_variables and not asked.explicit_variables:
        warnings.append(
            f"the --env values of job {job.id} were erased when it ended, so the new job has only "
            "your environment. To set them again, give --env."
        )
    names = set(spec.explicit_variables) - set(asked.explicit_variables)
    kept = {name: value for name, value in spec.environment.items() if name in names}
    awaited = as_fields(awaits)
    if job.array is not None and not job.state.is_final:
        awaited["after_element"] = spec.after_element  # its elements keep these
    again = replace(
        spec,
        environment=asked.environment | kept,
        explicit_variables=(*kept, *asked.explicit_variables),
        bundle=asked.bundle or spec.bundle,
        array=array,
        hold=False,
        **awaited,
    )
    return again, warnings


def _indices(job: Job, only_failed: bool, store: Store) -> str | None:
    """Return the new job's `--array`. An element becomes an array of one, to keep its index."""
    if job.array is None:
        if only_failed and job.state is not JobState.FAILED:
            raise JobRejected(f"job {job.id} has not failed. Leave out --failed to run it again.")
        return str(index_of(job.id)) if job.is_element else None
    if not only_failed:
        return job.spec.array
    states = store.element_states(job.id)
    if not (failed := sorted(i for i, state in states.items() if state is JobState.FAILED)):
        raise JobRejected(f"no element of array {job.id} has failed. Leave out --failed for all.")
    return format_array(failed, spec_of(job).limit)
