"""The routes of the dashboard's pages. Lists are capped, so a large cluster has small pages too."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from shoal.controller.api.nodes import node_statuses
from shoal.controller.api.queue_shares import queue_shares
from shoal.controller.web.dashboard.authentication import VisitorDep, page, redirect
from shoal.controller.web.dashboard.log_tails import log_tails
from shoal.controller.web.dashboard.timeline import timeline_of
from shoal.controller.web.dependencies import ServiceDep
from shoal.protocol.api import LATEST_TIME, MAX_COUNT, JobFilter
from shoal.records.jobs import JobState
from shoal.util import clock

_OVERVIEW_ROWS = 12
_PAGE_ROWS = 100

router = APIRouter()


@router.get("/")
async def overview(request: Request, service: ServiceDep, visitor: VisitorDep) -> Response:
    job_service, caller, scheduler = service.jobs, visitor.caller, service.committer.shown.scheduler
    nodes = node_statuses(service.node_tracker, service.committer)
    queues = {
        label: [q for q in queue_shares(scheduler, label) if q.maximum or not label]
        for label in sorted({node.label for node in nodes} or {""})
    }
    jobs = [
        job
        for state in (JobState.RUNNING, JobState.QUEUED)
        for job in job_service.unfinished(caller, JobFilter(state=state), _OVERVIEW_ROWS)
    ]
    jobs += job_service.finished(caller, JobFilter(), None, max(0, _OVERVIEW_ROWS - len(jobs)))
    return page(
        request, "overview.html", queues=queues, jobs=jobs, nodes=nodes, shown=_OVERVIEW_ROWS
    )


@router.get("/nodes")
async def node_list(
    request: Request, service: ServiceDep, _: VisitorDep, skip: Annotated[int, Query(ge=0)] = 0
) -> Response:
    nodes = node_statuses(service.node_tracker, service.committer)[skip:]
    next_page = len(nodes) > _PAGE_ROWS and f"?skip={skip + _PAGE_ROWS}"
    return page(request, "nodes.html", nodes=nodes[:_PAGE_ROWS], next_page=next_page)


@router.get("/usage")
async def usage_list(
    request: Request,
    service: ServiceDep,
    _: VisitorDep,
    days: Annotated[int, Query(ge=1, le=10_000)] = 30,
) -> Response:
    usage = service.usage(clock.unix_now() - days * 86400, LATEST_TIME)
    return page(request, "usage.html", usage=usage, days=days)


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
