"""The dashboard's page of a job or an array."""

from fastapi import APIRouter, Request, Response

from shoal.controller.web.dashboard.authentication import VisitorDep, page
from shoal.controller.web.dashboard.job import actions, logs, tables
from shoal.controller.web.dashboard.job.log_parts import log_tails
from shoal.controller.web.dashboard.job.related import dependencies, dependents
from shoal.controller.web.dashboard.job.timeline import timeline_of
from shoal.controller.web.dependencies import ServiceDep
from shoal.util import clock

_STEPS_SHOWN = 20

router = APIRouter()
router.include_router(actions.router)
router.include_router(logs.router)
router.include_router(tables.router)


@router.get("/jobs/{job}")
async def job_page(
    request: Request,
    service: ServiceDep,
    visitor: VisitorDep,
    job: str,
    worker: int | None = None,
    state: tables.StateFilter = "",
) -> Response:
    """`worker` chooses whose logs are shown, and `state` which elements."""
    jobs, caller = service.jobs, visitor.caller
    status = await jobs.status(caller, job)
    visible, events = jobs.visible(caller, job), jobs.latest_events(caller, job)
    return page(
        request,
        "job.html",
        job=status,
        is_own=visible.is_full,
        actions=actions.offered(service, caller, status),
        rerun_path=actions.RERUN_PATH,
        why=jobs.why(caller, job),
        dependencies=dependencies(visible, status),
        dependents=dependents(service.committer.shown, job),
        timeline=timeline_of(status, events, clock.unix_now()),
        workers=tables.workers(status, 0),
        events=tables.events(service, caller, job, 0),
        steps=tables.steps(service, caller, job, 0, _STEPS_SHOWN),
        elements=tables.elements(service, caller, status, state, 0),
        chosen_state=state,
        chosen_worker=worker,
        logs=await log_tails(jobs, caller, status, worker) if visible.is_full else [],
    )
