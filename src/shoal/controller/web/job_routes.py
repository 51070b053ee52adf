"""The API's routes for jobs."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from shoal.controller.api.job_usage import history_of
from shoal.controller.web.dependencies import (
    NEEDS_TOKEN,
    CallerDep,
    ServiceDep,
    body_chunks,
    decode_body,
    json_response,
    service_of,
)
from shoal.controller.web.job_body import read_spec
from shoal.protocol.api import LONGEST_WAIT, MAX_COUNT, PAGE_SIZE, JobFilter, Rerun, Watch
from shoal.records.batch import SignalTarget
from shoal.records.jobs import JobState
from shoal.records.metrics import MAX_POINTS, MIN_POINTS

router = APIRouter(prefix="/jobs", tags=["jobs"], dependencies=NEEDS_TOKEN)
uploads = APIRouter(tags=["jobs"], dependencies=NEEDS_TOKEN)


@uploads.post("/bundles", status_code=201)
async def upload(service: ServiceDep, request: Request) -> Response:
    """Stores a tar archive, and returns the id to give as a job's `bundle` within the hour."""
    return json_response(await service.jobs.bundles.receive(body_chunks(request)), 201)


@router.post("", status_code=201)
async def submit(request: Request) -> Response:
    """Submits a job, and returns its id once the job is on disk."""
    spec = await read_spec(request)
    return json_response(await service_of(request).jobs.submit(request.user, spec), 201)


@router.get("")
async def jobs(
    service: ServiceDep,
    caller: CallerDep,
    user: str | None = None,
    queue: str | None = None,
    state: JobState | None = None,
    history: Annotated[int, Query(ge=0, le=PAGE_SIZE)] = PAGE_SIZE,
    before: Annotated[int | None, Query(ge=1, le=MAX_COUNT)] = None,
) -> Response:
    """Lists the unfinished jobs and the newest `history` finished ones, oldest first.

    An array is one entry. With `before`, it lists only finished jobs with a lower id: the next
    page of the history.
    """
    wanted = JobFilter(user=user, queue=queue and queue.removeprefix("root."), state=state)
    found = service.jobs.finished(caller, wanted, before, history, with_workers=True)
    if before is None:
        found += service.jobs.unfinished(caller, wanted)
    return json_response(sorted(found, key=lambda job: int(job.id)))


@router.get("/{job}")
async def status(
    request: Request,
    job: str,
    wait: Annotated[float, Query(ge=0, le=LONGEST_WAIT)] = 0,
) -> Response:
    """Returns the job's status, after waiting up to `wait` seconds for the job to end."""
    return json_response(await service_of(request).jobs.status(request.user, job, wait))


@router.get("/{job}/elements")
async def elements(
    service: ServiceDep,
    caller: CallerDep,
    job: str,
    skip: Annotated[int, Query(ge=0, le=MAX_COUNT)] = 0,
) -> Response:
    """Returns the statuses of up to 1,000 of an array's elements, after the first `skip`."""
    return json_response(service.jobs.elements(caller, job, skip, PAGE_SIZE))


@router.get("/{job}/why")
async def why(service: ServiceDep, caller: CallerDep, job: str) -> Response:
    """Explains the job's current state, such as why it is still queued."""
    return json_response(service.jobs.why(caller, job))


@router.get("/{job}/usage")
async def usage_history(service: ServiceDep, caller: CallerDep, job: str) -> Response:
    """Returns the job's use over time, in at most 100 periods."""
    return json_response(history_of(service.jobs.visible(caller, job).job))


@router.get("/{job}/metrics")
async def logged_metrics(
    service: ServiceDep,
    caller: CallerDep,
    job: str,
    name: Annotated[list[str] | None, Query()] = None,
    points: Annotated[int, Query(ge=MIN_POINTS, le=MAX_POINTS)] = MAX_POINTS,
) -> Response:
    """Returns the series that the job has logged, or those with a `name`, which may be repeated.

    Each is thinned to at most `points`, among which are its lowest and highest values.
    """
    return json_response(service.jobs.metrics(caller, job, name or (), points))


@router.get("/{job}/events")
async def events(
    service: ServiceDep,
    caller: CallerDep,
    job: str,
    after: Annotated[int, Query(ge=0, le=MAX_COUNT)] = 0,
) -> Response:
    """Returns up to 1,000 of the job's events, those whose `seq` is above `after`."""
    return json_response(service.jobs.events(caller, job, after))


@router.post("/{job}/watch")
async def watch(service: ServiceDep, caller: CallerDep, job: str, request: Request) -> Response:
    """Returns the job's new events and output, as soon as there are any.

    The response is one line of JSON, followed by the output's bytes.
    """
    asked = await decode_body(request, Watch)
    news = await service.jobs.watch(caller, job, asked.after, asked.logs, asked.wait)
    return Response(news.pack(), media_type="application/octet-stream")


@router.post("/{job}/rerun", status_code=201)
async def rerun(service: ServiceDep, caller: CallerDep, job: str, request: Request) -> Response:
    """Submits the caller's job again, or an array's `failed` elements, with a new environment."""
    asked = await decode_body(request, Rerun)
    return json_response(await service.jobs.rerun(caller, job, asked), 201)


@router.post("/{job}/cancel")
async def cancel(
    service: ServiceDep,
    caller: CallerDep,
    job: str,
    grace: Annotated[float | None, Query(ge=0, le=3600)] = None,
) -> Response:
    """Cancels the job.

    Its workers get SIGTERM, or notice if they call `should_stop()`, and SIGKILL after `grace`
    seconds (by default, the job's grace). The queue's `max_grace`, if set, bounds `grace` unless
    the caller is an admin.
    """
    await service.jobs.cancel(caller, job, grace)
    return json_response(None)


@router.post("/{job}/signal")
async def signal(
    service: ServiceDep,
    caller: CallerDep,
    job: str,
    number: int,
    target: SignalTarget = SignalTarget.MAIN,
) -> Response:
    """Sends the signal with this `number` to the main process of each of the job's workers.

    Another `target` is its `steps`, its command's own process (`shell`), or `all` of its processes.
    It is refused if no worker runs.
    """
    await service.jobs.send_signal(caller, job, number, target)
    return json_response(None)
