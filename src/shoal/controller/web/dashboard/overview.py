"""The dashboard's first page: the queues, and some of the jobs and nodes."""

from fastapi import APIRouter, Request, Response

from shoal.controller.api.job_listing import JobListing
from shoal.controller.api.nodes import node_statuses
from shoal.controller.api.queue_shares import queue_shares
from shoal.controller.web.dashboard.authentication import VisitorDep, page
from shoal.controller.web.dependencies import ServiceDep
from shoal.protocol.api import JobFilter
from shoal.records.jobs import JobState

_ROWS = 12

router = APIRouter()


@router.get("/")
async def overview(request: Request, service: ServiceDep, visitor: VisitorDep) -> Response:
    scheduler = service.committer.shown.scheduler
    nodes = node_statuses(service.node_tracker, service.committer)
    queues = {
        label: [q for q in queue_shares(scheduler, label) if q.maximum or not label]
        for label in sorted({node.label for node in nodes} or {""})
    }
    listing = JobListing(service.jobs, service.committer, visitor.caller, JobFilter())
    unfinished = listing.unfinished()
    running, waiting = unfinished[JobState.RUNNING], unfinished[JobState.QUEUED]
    jobs = listing.statuses(running[:_ROWS] + waiting[:_ROWS])
    ended = listing.ended(None, _ROWS - len(jobs)).jobs if len(jobs) < _ROWS else []
    ended_count = listing.count_ended()
    # Each kind's word, its count, how many are left out, and the link to all of it.
    kinds = [
        ("running", len(running), len(running[_ROWS:]), "?state=running"),
        ("waiting", len(waiting), len(waiting[_ROWS:]), "?state=queued"),
        ("finished", ended_count, ended_count - len(ended), "#finished"),
    ]
    in_trouble_first = sorted(nodes, key=lambda node: (node.state == "up", not node.draining))
    return page(
        request,
        "overview.html",
        queues=queues,
        jobs=jobs + ended,
        kinds=kinds,
        nodes=nodes,
        shown_nodes=in_trouble_first[:_ROWS],
    )
