"""The dashboard's page of a job or an array."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from shoal.controller.web.dashboard.authentication import VisitorDep, page, redirect
from shoal.controller.web.dashboard.log_tails import log_tails
from shoal.controller.web.dashboard.timeline import timeline_of
from shoal.controller.web.dependencies import ServiceDep
from shoal.protocol.api import MAX_COUNT
from shoal.util import clock

_PAGE_ROWS = 100

router = APIRouter()


@router.get("/jobs/{job}")
async def job_page(
    request: Request,
    service: ServiceDep,
    visitor: VisitorDep,
    job: str,
    worker: int | None = None,
    skip: Annotated[int, Query(ge=0, le=MAX_COUNT)] = 0,
) -> Response:
    job_service, caller = service.jobs, visitor.caller
    status = await job_service.status(caller, job)
    why, events, is_own = (
        job_service.why(caller, job),
        job_service.latest_events(caller, job),
        status.command is not None,
    )
    return page(
        request,
        "job.html",
        job=status,
        is_own=is_own,
        why=why,
        timeline=timeline_of(status, events, clock.unix_now()),
        workers=status.workers[:_PAGE_ROWS],
        events=events[-_PAGE_ROWS:],
        chosen=worker,
        elements=job_service.elements(caller, job, skip, _PAGE_ROWS) if status.array else [],
        next_page=status.array and skip + _PAGE_ROWS < status.array.size and skip + _PAGE_ROWS,
        logs=await log_tails(job_service, caller, status, worker) if is_own else [],
    )


@router.post("/jobs/{job}/cancel")
async def cancel_job(
    request: Request, service: ServiceDep, visitor: VisitorDep, job: str
) -> Response:
    await service.jobs.cancel(visitor.caller, job, None)
    return redirect(request, f"/jobs/{job}")
