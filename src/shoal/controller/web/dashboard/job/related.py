"""The jobs that a job waits for, and those that wait for it."""

from typing import Literal

from shoal.controller.api.visibility import Visibility
from shoal.lifecycle import Cluster
from shoal.protocol.api import JobStatus
from shoal.records.arrays import base_id
from shoal.records.dependencies import Dependency

Standing = Literal["waiting", "unmet", ""]


def dependencies(visible: Visibility, job: JobStatus) -> list[tuple[Dependency, Standing]]:
    """Return all of a job's dependencies, with those that still keep it back first."""
    unmet: list[tuple[Dependency, Standing]] = [(each, "unmet") for each in job.unmet]
    waiting: Standing = "" if job.state.is_final else "waiting"
    found = unmet + [(each, waiting) for each in job.waits_for]
    # An element waits for one element of the array that its spec names.
    named = {(d.condition, name) for d, _ in found for name in (d.job, base_id(d.job))}
    return found + [(d, "") for d in visible.dependencies() if (d.condition, d.job) not in named]


def dependents(cluster: Cluster, job_id: str) -> list[str]:
    """Return the ids of the jobs that wait for this one now."""
    return [
        job.id
        for job in cluster.jobs.values()
        if job.awaits and any(each.job == job_id for each in job.awaits)
    ]
