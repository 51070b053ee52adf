"""The API's routes for jobs."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from shoal.controller.web.dependencies import (
    NEEDS_TOKEN,
    TheCaller,
    TheService,
    answer,
    body,
    pieces,
)
from shoal.protocol.api import LONGEST_WAIT, MAX_COUNT, PAGE_SIZE, JobFilter, Watch
from shoal.records.jobs import JobSpec, JobState

router = APIRouter(prefix="/jobs", tags=["jobs"], dependencies=NEEDS_TOKEN)
uploads = APIRouter(tags=["jobs"], dependencies=NEEDS_TOKEN)


@uploads.post("/bundles", status_code=201)
async def upload(service: TheService, request: Request) -> Response:
    """Takes a tar archive, and answers with what a job's `bundle` is to be, within the hour."""
    return answer(await service.jobs.bundles.receive(pieces(request)), 201)


@router.post("", status_code=201)
async def submit(service: TheService, caller: TheCaller, request: Request) -> Response:
    """Answers with the job's id, once the job is on disk."""
    return answer(await service.jobs.submit(caller, await body(request, JobSpec)), 201)


@router.get("")
async def jobs(
    service: TheService,
    caller: TheCaller,
    user: str | None = None,
    queue: str | None = None,
    state: JobState | None = None,
    history: Annotated[int, Query(ge=0, le=PAGE_SIZE)] = PAGE_SIZE,
    before: Annotated[int | None, Query(ge=1, le=MAX_COUNT)] = None,
) -> Response:
    """The unfinished jobs and the newest `history` finished ones, oldest first.

    With `before`, only finished jobs with a lower id: the next page of the history.
    """
    wanted = JobFilter(user=user, queue=queue and queue.removeprefix("root."), state=state)
    found = service.jobs.finished(caller, wanted, before, history, with_workers=True)
    if before is None:
        found += service.jobs.unfinished(caller, wanted)
    return answer(sorted(found, key=lambda job: int(job.id)))


@router.get("/{job}")
async def status(
    service: TheService,
    caller: TheCaller,
    job: str,
    wait: Annotated[float, Query(ge=0, le=LONGEST_WAIT)] = 0,
) -> Response:
    """First waits up to `wait` seconds for the job to end."""
    return answer(await service.jobs.status(caller, job, wait))


@router.get("/{job}/why")
async def why(service: TheService, job: str) -> Response:
    """Why the job waits."""
    return answer(service.jobs.why(job))


@router.get("/{job}/events")
async def events(
    service: TheService, job: str, after: Annotated[int, Query(ge=0, le=MAX_COUNT)] = 0
) -> Response:
    """Up to 1,000 events, those whose `seq` is above `after`."""
    return answer(service.jobs.events(job, after))


@router.post("/{job}/watch")
async def watch(service: TheService, caller: TheCaller, job: str, request: Request) -> Response:
    """New events and output, as soon as there are any: a line of JSON, then the output's bytes."""
    asked = await body(request, Watch)
    news = await service.jobs.watch(caller, job, asked.after, asked.logs, asked.wait)
    return Response(news.pack(), media_type="application/octet-stream")


@router.post("/{job}/cancel")
async def cancel(
    service: TheService,
    caller: TheCaller,
    job: str,
    grace: Annotated[float | None, Query(ge=0, le=3600)] = None,
) -> Response:
    """Workers get SIGTERM, and SIGKILL after `grace` seconds or else the cluster's grace."""
    await service.jobs.cancel(caller, job, grace)
    return answer(None)
