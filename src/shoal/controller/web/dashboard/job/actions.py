"""The actions on a job's page. Each is checked and carried out as the same command would be."""

import os
import re
import sys
from typing import Literal

from fastapi import APIRouter, Request, Response

from shoal.controller.api.access import Caller
from shoal.controller.service import Service
from shoal.controller.web.dashboard.authentication import VisitorDep, page, read_form, redirect
from shoal.controller.web.dependencies import ServiceDep
from shoal.errors import Forbidden, InvalidArgument, JobRejected, Unavailable
from shoal.protocol.api import STATUS_CODES, JobStatus, Rerun
from shoal.records.control import Changes
from shoal.records.jobs import JobState

Action = Literal["hold", "release", "requeue", "priority", "rerun", "cancel"]

# A browser has no environment to give, and a job's own is erased when it ends.
RERUN_PATH = os.pathsep.join([os.path.dirname(sys.executable), "/usr/local/bin:/usr/bin:/bin"])
_REFUSALS = (InvalidArgument, Forbidden, JobRejected, Unavailable)
_QUOTED = re.compile("'[^']*'|\"[^\"]*\"")

router = APIRouter()


def offered(service: Service, caller: Caller, status: JobStatus) -> set[Action]:
    """Return the actions that the caller may take on a job, and that have a point in its state."""
    visible = service.jobs.visible(caller, status.id)
    job, found = visible.job, set[Action]()
    if not visible.is_full:
        return found
    if not job.state.is_final:
        found.add("cancel")
        if not job.is_ending:
            found |= {"release" if job.is_held else "hold", "priority"}
    is_running = job.state is JobState.RUNNING and job.teardown is None
    may_return = job.state.is_final and service.committer.cluster.revival.ended(job)
    if job.spec.may_requeue and (is_running or may_return):
        found.add("requeue")
    has_ended = job.state.is_final or (status.array and status.array.counts[JobState.FAILED])
    if has_ended and caller.name == status.user and not job.spec.is_interactive:
        found.add("rerun")
    return found


@router.post("/jobs/{job}/{action}")
async def act(
    request: Request, service: ServiceDep, visitor: VisitorDep, job: str, action: Action
) -> Response:
    try:
        shown = await _carry_out(service, visitor.caller, job, action, await read_form(request))
    except _REFUSALS as error:
        status = next(STATUS_CODES[kind] for kind in _REFUSALS if isinstance(error, kind))
        return page(request, "job/refused.html", status, job=job, message=str(error))
    return redirect(request, f"/jobs/{shown}")


async def _carry_out(
    service: Service, caller: Caller, job: str, action: Action, form: dict[str, str]
) -> str:
    """Carry out an action, and return the id of the job to show next."""
    match action:
        case "hold" | "release":
            await service.control.set_held(caller, [job], action == "hold")
        case "requeue":
            await service.control.requeue(caller, [job])
        case "priority":
            await service.control.update(caller, job, Changes(priority=_priority(form)))
        case "cancel":
            await service.jobs.cancel(caller, job, None)
        case "rerun":
            return (await service.jobs.rerun(caller, job, _rerun(service, caller, job, form))).job
    return job


def _priority(form: dict[str, str]) -> int:
    text = form.get("priority", "")
    try:
        return int(text)
    except ValueError:
        raise InvalidArgument(
            f"a priority is a whole number, such as 5 or -1, and not {text[:40]!r}."
        ) from None


def _rerun(service: Service, caller: Caller, job_id: str, form: dict[str, str]) -> Rerun:
    job, failed = service.jobs.visible(caller, job_id).job, "failed" in form
    if not job.state.is_final:
        return Rerun(failed=failed, environment=job.spec.environment)
    given = _variables(form.get("environment", ""))
    return Rerun(
        failed=failed,
        environment={"PATH": RERUN_PATH} | given,
        explicit_variables=tuple(name for name in given if given[name] != RERUN_PATH),
    )


def _variables(text: str) -> dict[str, str]:
    """Read NAME=VALUE lines. A wrong line is not quoted, since it may hold a secret."""
    variables = {}
    for number, line in enumerate(text.splitlines(), 1):
        name, equals, value = line.strip().removeprefix("export ").partition("=")
        if equals and len(name.split()) == 1:
            variables[name.strip()] = _unquoted(value.strip())
        elif line.strip():
            raise InvalidArgument(
                f"line {number} of the environment is not NAME=VALUE. Give one variable a line."
            )
    return variables


def _unquoted(value: str) -> str:
    """Drop the quotes that a value has in a shell script or a .env file."""
    return value[1:-1] if _QUOTED.fullmatch(value) else value
