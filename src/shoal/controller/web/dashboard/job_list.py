"""The dashboard's list of jobs, with its search, its filters and its pages."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from shoal.controller.api.job_listing import EndedJobs, JobListing
from shoal.controller.web.dashboard.authentication import VisitorDep, page
from shoal.controller.web.dashboard.paging import PAGE_ROWS, Pager, Skip, link
from shoal.controller.web.dependencies import ServiceDep
from shoal.protocol.api import MAX_COUNT, JobFilter
from shoal.records.jobs import JobState

_TITLES = {JobState.RUNNING: "Running", JobState.QUEUED: "Waiting"}

router = APIRouter()


@router.get("/jobs")
async def job_list(
    request: Request,
    service: ServiceDep,
    visitor: VisitorDep,
    q: str = "",
    user: str = "",
    queue: str = "",
    state: JobState | Literal[""] = "",
    skip: Skip = 0,
    before: Annotated[int | None, Query(ge=1, le=MAX_COUNT)] = None,
) -> Response:
    """Lists jobs. `skip` pages through the unfinished ones, and `before` through the others."""
    text, user = q.strip(), user.strip()
    wanted = JobFilter(user=user or None, queue=queue or None, state=state or None)
    listing = JobListing(service.jobs, service.committer, visitor.caller, wanted, text)
    query = {"q": text, "user": user, "queue": queue, "state": str(state)}

    unfinished = []
    for each, ids in listing.unfinished().items() if before is None else ():
        pager = Pager.of(len(ids), skip, **query | {"state": each.value})
        unfinished.append((_TITLES[each], listing.statuses(pager.cut(ids)), pager))
    lists_ended = state not in _TITLES
    ended = listing.ended(before, PAGE_ROWS) if lists_ended else EndedJobs([], None)
    return page(
        request,
        "jobs.html",
        query=query,
        with_id=listing.with_id() if before is None and not skip else [],
        unfinished=[section for section in unfinished if section[1]],
        ended=ended.jobs,
        ended_count=listing.count_ended() if ended.jobs and not text else None,
        newest=before and link(query),
        older=ended.next_before and link(query, before=ended.next_before),
        is_search_cut=ended.next_before and len(ended.jobs) < PAGE_ROWS,
        mine=link(query, user=visitor.caller.name),
        queues=[each.path for each in service.scheduler.policy.root.walk() if each.path],
        states=list(JobState),
    )
