"""The dashboard's first page: the queues, and some of the jobs and nodes."""

from fastapi import APIRouter, Request, Response

from shoal.controller.api.nodes import node_statuses
from shoal.controller.api.queue_shares import queue_shares
from shoal.controller.web.dashboard.authentication import VisitorDep, page
from shoal.controller.web.dependencies import ServiceDep
from shoal.protocol.api import JobFilter
from shoal.records.jobs import JobState

_OVERVIEW_ROWS = 12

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
