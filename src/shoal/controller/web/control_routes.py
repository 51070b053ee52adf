"""The API's routes that change submitted jobs. Each answers once its change is on disk."""

from fastapi import APIRouter, Request, Response

from shoal.controller.web.dependencies import (
    NEEDS_TOKEN,
    CallerDep,
    ServiceDep,
    decode_body,
    json_response,
)
from shoal.protocol.control import Cancelled, Named, Selection, Update

router = APIRouter(prefix="/jobs", tags=["jobs"], dependencies=NEEDS_TOKEN)

# The types of the routes' bodies, for the OpenAPI document.
REQUEST_TYPES = {
    **dict.fromkeys(["hold", "release", "requeue"], Named),
    "update": Update,
    "cancel_many": Selection,
}
RESPONSE_TYPES = {"cancel_many": Cancelled}


@router.post("/hold")
async def hold(service: ServiceDep, caller: CallerDep, request: Request) -> Response:
    """Keeps the jobs from starting until they are released. One that runs goes on."""
    await service.control.set_held(caller, (await decode_body(request, Named)).jobs, True)
    return json_response(None)


@router.post("/release")
async def release(service: ServiceDep, caller: CallerDep, request: Request) -> Response:
    """Lets held jobs start."""
    await service.control.set_held(caller, (await decode_body(request, Named)).jobs, False)
    return json_response(None)


@router.post("/requeue")
async def requeue(
    service: ServiceDep, caller: CallerDep, request: Request, hold: bool = False
) -> Response:
    """Stops running jobs with notice, and queues them again. This spends no restart.

    A job with a stored script may also have ended, within the last five minutes. With `hold`,
    each then waits until it is released.
    """
    await service.control.requeue(caller, (await decode_body(request, Named)).jobs, hold)
    return json_response(None)


@router.post("/update")
async def update(service: ServiceDep, caller: CallerDep, request: Request) -> Response:
    """Changes a job's options, such as its time limit, if it would be admitted like that."""
    asked = await decode_body(request, Update)
    await service.control.update(caller, asked.job, asked.changes)
    return json_response(None)


@router.post("/cancel")
async def cancel_many(service: ServiceDep, caller: CallerDep, request: Request) -> Response:
    """Cancels the jobs that meet every given condition, of those that the caller may cancel.

    A request with no id and no condition is refused.
    """
    return json_response(
        await service.control.cancel(caller, await decode_body(request, Selection))
    )
