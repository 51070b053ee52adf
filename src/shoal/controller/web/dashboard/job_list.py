"""The dashboard's list of jobs."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from shoal.controller.web.dashboard.authentication import VisitorDep, page
from shoal.controller.web.dependencies import ServiceDep
from shoal.protocol.api import MAX_COUNT, JobFilter
from shoal.records.jobs import JobState

_PAGE_ROWS = 100

router = APIRouter()


@router.get("/jobs")
async def job_list(
    request: Request,
    service: ServiceDep,
    visitor: VisitorDep,
    user: str = "",
    queue: str = "",
    state: JobState | Literal[""] = "",
    before: Annotated[int | None, Query(ge=1, le=MAX_COUNT)] = None,
) -> Response:
    wanted = JobFilter(user=user.strip() or None, queue=queue or None, state=state or None)
    job_service, caller, found = service.jobs, visitor.caller, {}
    for title, section_state in ("Running", JobState.RUNNING), ("Waiting", JobState.QUEUED):
        if before is None and state in ("", section_state):
            narrowed = JobFilter(user=wanted.user, queue=wanted.queue, state=section_state)
            found[title] = job_service.unfinished(caller, narrowed, _PAGE_ROWS + 1)
    finished = found["Finished"] = job_service.finished(caller, wanted, before, _PAGE_ROWS + 1)
    last_shown = finished[:_PAGE_ROWS][-1].id if finished else ""
    return page(
        request,
        "jobs.html",
        sections=[(title, jobs[:_PAGE_ROWS], jobs[_PAGE_ROWS:]) for title, jobs in found.items()],
        older=f"?{request.url.include_query_params(before=last_shown).query}",
        wanted=wanted,
        queues=[each.path for each in service.scheduler.policy.root.walk() if each.path],
        states=list(JobState),
    )
