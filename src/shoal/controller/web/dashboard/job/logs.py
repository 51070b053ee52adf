"""The page of one log, which `log.js` also reads to extend a log in place, and its download."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse

from shoal.controller.api.access import Caller
from shoal.controller.api.jobs import JobService
from shoal.controller.web.dashboard.authentication import VisitorDep, page
from shoal.controller.web.dashboard.job import log_parts
from shoal.controller.web.dependencies import ServiceDep
from shoal.errors import NotFound, Unavailable
from shoal.protocol.api import MAX_COUNT, Output
from shoal.protocol.messages import LogPosition
from shoal.records.jobs import WorkerId

_DOWNLOAD_PATIENCE = 30.0
_CUT_SHORT = b"\n[shoal: the rest of this log could not be read from its node]\n"

Offset = Annotated[int | None, Query(ge=0, le=MAX_COUNT)]

router = APIRouter()


@router.get("/jobs/{job}/logs/{slot}/{attempt}")
async def log_page(
    request: Request,
    service: ServiceDep,
    visitor: VisitorDep,
    job: str,
    slot: int,
    attempt: int,
    before: Offset = None,
    after: Offset = None,
) -> Response:
    jobs, caller, worker = service.jobs, visitor.caller, WorkerId(job, slot, attempt)
    if before is not None:
        part = await log_parts.part_before(jobs, caller, worker, before)
    elif after is not None:
        part = await log_parts.part_after(jobs, caller, worker, after)
    else:
        (part,) = await log_parts.tails(jobs, caller, [worker])
    return page(request, "job/log.html", job=await jobs.status(caller, job), log=part)


@router.get("/jobs/{job}/logs/{slot}/{attempt}/download")
async def download_log(
    service: ServiceDep, visitor: VisitorDep, job: str, slot: int, attempt: int
) -> Response:
    jobs, caller = service.jobs, visitor.caller
    start = LogPosition(WorkerId(job, slot, attempt))
    (first,) = await log_parts.read(jobs, caller, [start], _DOWNLOAD_PATIENCE)
    if first is None:
        raise Unavailable("this log's node does not answer. Try again once it is back.")
    name = f"job-{job}-worker-{slot}{f'-restart-{attempt}' if attempt else ''}.log"
    headers = {
        "Content-Disposition": f'attachment; filename="{name}"',
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-store",
    }
    return StreamingResponse(_whole_log(jobs, caller, first), 200, headers, "text/plain")


async def _whole_log(jobs: JobService, caller: Caller, first: Output) -> AsyncIterator[bytes]:
    """Yield a log as far as it went at the `first` read, so that a growing one has an end too."""
    yield first.data
    offset, size = len(first.data), first.extent.size
    while offset < size:
        position = LogPosition(first.extent.worker, offset)
        try:
            (output,) = await log_parts.read(jobs, caller, [position], _DOWNLOAD_PATIENCE)
        except NotFound:  # the job has just been deleted
            output = None
        if output is None or not output.data:
            yield _CUT_SHORT
            return
        yield output.data[: size - offset]
        offset += len(output.data)
