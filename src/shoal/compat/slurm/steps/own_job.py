"""The job that `salloc`, or an `srun` outside a job, submits for itself and waits for."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from msgspec.structs import replace

from shoal.client.connection import ApiConnection
from shoal.client.remote import RemoteJobs
from shoal.client.steps import RunningStep
from shoal.client.terminal import PLACEHOLDER
from shoal.compat.slurm import messages
from shoal.compat.slurm.messages import UsageError
from shoal.compat.slurm.submit import exports, submission
from shoal.compat.slurm.submit.request import Request
from shoal.compat.slurm.submit.site import Site
from shoal.errors import Forbidden, JobRejected, ShoalError
from shoal.records.jobs import JobSpec, JobState
from shoal.records.steps import Step, StepSpec

_BUSY = "Unable to allocate resources: Requested nodes are busy"
_LOOK_INTERVAL = 0.2


def describe(connection: ApiConnection, request: Request, name: str) -> JobSpec:
    """Return a job that runs nothing itself, and lasts for as long as a step holds it."""
    spec = submission.describe_job(request, Site.fetch(connection), name=name, command=PLACEHOLDER)
    # Its tasks bring their own variables.
    return replace(
        spec,
        environment={"PATH": "/usr/bin:/bin"},
        explicit_variables=(),
        is_interactive=True,
        may_requeue=False,
    )


def caller_variables() -> dict[str, str]:
    """Return this process's variables, without those that describe a job that it runs in."""
    return exports.exported(exports.Export(), os.environ)


@contextmanager
def held(
    connection: ApiConnection, spec: JobSpec, step: StepSpec, patience: int | None, is_quiet: bool
) -> Iterator[tuple[RunningStep, Step]]:
    """Submit a job, and yield the step that holds it once it runs. It ends with the block."""
    with ExitStack() as cleanup:
        with _submitted(connection, spec) as job:
            running = cleanup.enter_context(closing(RunningStep(connection, job, step)))
            reasons: list[str] = []

            def on_wait(reason: str) -> None:
                if not (reasons or is_quiet or patience is not None):
                    messages.say(f"job {job} queued and waiting for resources")
                reasons.append(reason)

            started = running.start(on_wait, patience)
        if reasons and not is_quiet:
            messages.say(f"job {job} has been allocated resources")
        yield running, started


def start_unheld(connection: ApiConnection, spec: JobSpec, patience: int | None) -> str:
    """Submit a job that lasts until it is cancelled, and return its id once it runs."""
    since = time.monotonic()
    with _submitted(connection, replace(spec, is_interactive=False)) as job:
        jobs = RemoteJobs(connection)
        while (status := jobs.status(job, _LOOK_INTERVAL)).state is JobState.QUEUED:
            if patience is not None and time.monotonic() - since > patience:
                raise TimeoutError
        if status.state.is_final:
            raise UsageError(f"Job allocation {job} has been revoked: {status.reason}")
    return job


@contextmanager
def _submitted(connection: ApiConnection, spec: JobSpec) -> Iterator[str]:
    """Submit a job and yield its id. It is cancelled if the wait for it fails or is interrupted."""
    try:
        job = submission.submit(connection, spec)
    except (JobRejected, Forbidden) as error:
        raise UsageError(f"Unable to allocate resources: {error}") from None
    try:
        yield job
    except BaseException as error:
        with suppress(ShoalError):
            RemoteJobs(connection).cancel(job)
        if isinstance(error, TimeoutError):
            raise UsageError(_BUSY) from None
        if not isinstance(error, Exception):
            messages.say(f"Job allocation {job} has been revoked")
        raise
