"""The long tables of a job, in pages: its workers, events, steps, logs and elements."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Generic, TypeVar

from fastapi import APIRouter, Query, Request, Response

from shoal.controller.api.access import Caller
from shoal.controller.service import Service
from shoal.controller.web.dashboard.authentication import VisitorDep, page
from shoal.controller.web.dependencies import ServiceDep
from shoal.protocol.api import JobStatus, WorkerStatus
from shoal.records.jobs import Event, JobState, WorkerId
from shoal.records.steps import Step

_PAGE_ROWS = 100

Skip = Annotated[int, Query(ge=0, le=1 << 40)]
T = TypeVar("T")

router = APIRouter()


@dataclass(frozen=True)
class Rows(Generic[T]):
    """One page of a table of `total` rows: up to `size` of them, after the first `skip`."""

    shown: Sequence[T]
    total: int
    skip: int
    size: int = _PAGE_ROWS


def workers(job: JobStatus, skip: int) -> Rows[WorkerStatus]:
    return Rows(job.workers[skip : skip + _PAGE_ROWS], len(job.workers), skip)


def events(service: Service, caller: Caller, job: str, skip: int) -> Rows[Event]:
    """Return a page of a job's events, newest first."""
    total = service.jobs.visible(caller, job).job.events
    last = max(0, total - skip)
    after = max(0, last - _PAGE_ROWS)
    return Rows(service.jobs.events(caller, job, after)[: last - after][::-1], total, skip)


def steps(
    service: Service, caller: Caller, job: str, skip: int, size: int = _PAGE_ROWS
) -> Rows[Step]:
    """Return a page of a job's steps, newest first."""
    visible, store = service.jobs.visible(caller, job), service.committer.store
    found = [visible.step(step) for step in store.latest_steps(job, skip, size)]
    return Rows(found, store.next_step_number(job), skip, size)


def elements(
    service: Service, caller: Caller, job: JobStatus, state: JobState | None, skip: int
) -> Rows[JobStatus]:
    """Return a page of an array's elements, or of those in one state. Another job has none."""
    every = job.elements or []
    places = [at for at, element in enumerate(every) if state in (None, element.state)]
    wanted = places[skip : skip + _PAGE_ROWS]
    if wanted and wanted[-1] - wanted[0] < len(wanted):
        found = service.jobs.elements(caller, job.id, wanted[0], len(wanted))
    else:
        found = [each for at in wanted for each in service.jobs.elements(caller, job.id, at, 1)]
    return Rows(found, len(places), skip)


@router.get("/jobs/{job}/workers")
async def worker_table(
    request: Request, service: ServiceDep, visitor: VisitorDep, job: str, skip: Skip = 0
) -> Response:
    status = await service.jobs.status(visitor.caller, job)
    is_own = service.jobs.visible(visitor.caller, job).is_full
    rows = workers(status, skip)
    return page(request, "job/table.html", job=status, kind="workers", rows=rows, is_own=is_own)


@router.get("/jobs/{job}/events")
async def event_table(
    request: Request, service: ServiceDep, visitor: VisitorDep, job: str, skip: Skip = 0
) -> Response:
    status = await service.jobs.status(visitor.caller, job)
    rows = events(service, visitor.caller, job, skip)
    return page(request, "job/table.html", job=status, kind="events", rows=rows)


@router.get("/jobs/{job}/steps")
async def step_table(
    request: Request, service: ServiceDep, visitor: VisitorDep, job: str, skip: Skip = 0
) -> Response:
    status = await service.jobs.status(visitor.caller, job)
    rows = steps(service, visitor.caller, job, skip)
    return page(request, "job/table.html", job=status, kind="steps", rows=rows)


@router.get("/jobs/{job}/logs")
async def log_table(
    request: Request, service: ServiceDep, visitor: VisitorDep, job: str, skip: Skip = 0
) -> Response:
    status = await service.jobs.status(visitor.caller, job)
    visible = service.jobs.visible(visitor.caller, job)
    visible.require_full("read its logs")
    records = visible.job.workers
    every = (
        (WorkerId(job, slot, attempt), worker.node_of(attempt))
        for slot, worker in sorted(records.items())
        for attempt in reversed(range(worker.starts))
    )
    total = sum(worker.starts for worker in records.values())
    rows = Rows(list(islice(every, skip, skip + _PAGE_ROWS)), total, skip)
    return page(request, "job/table.html", job=status, kind="logs", rows=rows)
