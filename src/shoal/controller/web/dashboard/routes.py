"""The dashboard's pages. Each shows a bounded part, however large the cluster is."""

import time
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from shoal.controller.api.queue_shares import queue_shares
from shoal.controller.web.dashboard.authentication import TheVisitor, page
from shoal.controller.web.dashboard.log_tails import log_tails
from shoal.controller.web.dashboard.timeline import timeline_of
from shoal.controller.web.dependencies import TheService
from shoal.protocol.api import LATEST_TIME, MAX_COUNT, JobFilter
from shoal.records.jobs import JobState

_IN_OVERVIEW = 12
_IN_A_LIST = 100

router = APIRouter()


@router.get("/")
async def overview(request: Request, service: TheService, visitor: TheVisitor) -> Response:
    nodes, desk, caller = service.node_tracker.statuses(), service.jobs, visitor.caller
    queues = {
        label: [q for q in queue_shares(service.scheduler, label) if q.maximum or not label]
        for label in sorted({node.label for node in nodes} or {""})
    }
    jobs = [
        job
        for state in (JobState.RUNNING, JobState.QUEUED)
        for job in desk.unfinished(caller, JobFilter(state=state), _IN_OVERVIEW)
    ]
    jobs += desk.finished(caller, JobFilter(), None, max(0, _IN_OVERVIEW - len(jobs)))
    return page(request, "overview.html", queues=queues, jobs=jobs, nodes=nodes, shown=_IN_OVERVIEW)


@router.get("/nodes")
async def node_list(
    request: Request, service: TheService, _: TheVisitor, skip: Annotated[int, Query(ge=0)] = 0
) -> Response:
    nodes = service.node_tracker.statuses()[skip:]
    next_page = len(nodes) > _IN_A_LIST and f"?skip={skip + _IN_A_LIST}"
    return page(request, "nodes.html", nodes=nodes[:_IN_A_LIST], next_page=next_page)


@router.get("/usage")
async def usage_list(
    request: Request,
    service: TheService,
    _: TheVisitor,
    days: Annotated[int, Query(ge=1, le=10_000)] = 30,
) -> Response:
    usage = service.usage(time.time() - days * 86400, LATEST_TIME)
    return page(request, "usage.html", usage=usage, days=days)


@router.get("/jobs")
async def job_list(
    request: Request,
    service: TheService,
    visitor: TheVisitor,
    user: str = "",
    queue: str = "",
    state: JobState | Literal[""] = "",
    before: Annotated[int | None, Query(ge=1, le=MAX_COUNT)] = None,
) -> Response:
    wanted = JobFilter(user=user.strip() or None, queue=queue or None, state=state or None)
    desk, caller, found = service.jobs, visitor.caller, {}
    for title, its_state in ("Running", JobState.RUNNING), ("Waiting", JobState.QUEUED):
        if before is None and state in ("", its_state):
            narrowed = JobFilter(user=wanted.user, queue=wanted.queue, state=its_state)
            found[title] = desk.unfinished(caller, narrowed, _IN_A_LIST + 1)
    finished = found["Finished"] = desk.finished(caller, wanted, before, _IN_A_LIST + 1)
    last_shown = finished[:_IN_A_LIST][-1].id if finished else ""
    return page(
        request,
        "jobs.html",
        sections=[(title, jobs[:_IN_A_LIST], jobs[_IN_A_LIST:]) for title, jobs in found.items()],
        older=f"?{request.url.include_query_params(before=last_shown).query}",
        wanted=wanted,
        queues=[each.path for each in service.scheduler.policy.root.walk() if each.path],
        states=list(JobState),
    )


@router.get("/jobs/{job}")
async def job_page(
    request: Request, service: TheService, visitor: TheVisitor, job: str, worker: int | None = None
) -> Response:
    desk, caller = service.jobs, visitor.caller
    status = await desk.status(caller, job)
    why, events, is_own = desk.why(job), desk.latest_events(job), status.command is not None
    return page(
        request,
        "job.html",
        job=status,
        is_own=is_own,
        why=why,
        timeline=timeline_of(status, events, time.time()),
        workers=status.workers[:_IN_A_LIST],
        events=events[-_IN_A_LIST:],
        chosen=worker,
        logs=await log_tails(desk, caller, status, worker) if is_own else [],
    )


@router.post("/jobs/{job}/cancel")
async def cancel_job(service: TheService, visitor: TheVisitor, job: str) -> Response:
    await service.jobs.cancel(visitor.caller, job, None)
    return RedirectResponse(f"/jobs/{job}", 303)
