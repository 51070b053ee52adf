"""The long tables of a job, in pages: its workers, events, steps, logs and elements."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Generic, Literal, TypeVar

from fastapi import APIRouter, Request, Response

from shoal.controller.api.access import Caller
from shoal.controller.service import Service
from shoal.controller.web.dashboard.authentication import VisitorDep, page
from shoal.controller.web.dashboard.paging import PAGE_ROWS, Pager, Skip
from shoal.controller.web.dependencies import ServiceDep
from shoal.protocol.api import JobStatus, WorkerStatus
from shoal.records.jobs import Event, JobState, WorkerId
from shoal.records.steps import Step

StateFilter = JobState | Literal[""]
T = TypeVar("T")

router = APIRouter()


@dataclass(frozen=True)
class Rows(Generic[T]):
    """The rows on one page of a table, and where they lie in it."""

    shown: Sequence[T]
    pager: Pager


def workers(job: JobStatus, skip: int) -> Rows[WorkerStatus]:
    pager = Pager.of(len(job.workers), skip)
    return Rows(pager.cut(job.workers), pager)


def events(service: Service, caller: Caller, job: str, skip: int) -> Rows[Event]:
    """Return a page of a job's events, newest first."""
    pager = Pager.of(service.jobs.visible(caller, job).job.events, skip)
    found = service.jobs.events(caller, job, pager.total - pager.end)
    return Rows(found[: pager.end - pager.skip][::-1], pager)


def steps(
    service: Service, caller: Caller, job: str, skip: int, size: int = PAGE_ROWS
) -> Rows[Step]:
    """Return a page of a job's steps, newest first."""
    visible, store = service.jobs.visible(caller, job), service.committer.store
    pager = Pager.of(store.next_step_number(job), skip)
    return Rows([visible.step(step) for step in store.latest_steps(job, pager.skip, size)], pager)


def elements(
    service: Service, caller: Caller, job: JobStatus, state: StateFilter, skip: int
) -> Rows[JobStatus]:
    """Return a page of an array's elements, or of those in one state. Another job has none."""
    every = job.elements or []
    places = [at for at, element in enumerate(every) if state in ("", element.state)]
    pager = Pager.of(len(places), skip, state=state)
    wanted = pager.cut(places)
    if wanted and wanted[-1] - wanted[0] < len(wanted):
        found = service.jobs.elements(caller, job.id, wanted[0], len(wanted))
    else:
        found = [each for at in wanted for each in service.jobs.elements(caller, job.id, at, 1)]
    return Rows(found, pager)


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


@router.get("/jobs/{job}/elements")
async def element_table(
    request: Request,
    service: ServiceDep,
    visitor: VisitorDep,
    job: str,
    state: StateFilter = "",
    skip: Skip = 0,
) -> Response:
    status = await service.jobs.status(visitor.caller, job)
    rows = elements(service, visitor.caller, status, state, skip)
    return page(request, "job/table.html", job=status, kind="elements", rows=rows)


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
    pager = Pager.of(sum(worker.starts for worker in records.values()), skip)
    rows = Rows(list(islice(every, pager.skip, pager.end)), pager)
    return page(request, "job/table.html", job=status, kind="logs", rows=rows)
