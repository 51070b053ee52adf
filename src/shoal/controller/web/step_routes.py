"""The API's routes that list and signal steps. `exec_routes.py` has the one that runs a step."""

from fastapi import APIRouter, Request, Response

from shoal.controller.web.dependencies import (
    NEEDS_TOKEN,
    CallerDep,
    ServiceDep,
    decode_body,
    json_response,
)
from shoal.records.steps import Step, StepQuery

router = APIRouter(tags=["steps"], dependencies=NEEDS_TOKEN)

# The types of the routes' bodies, for the OpenAPI document.
REQUEST_TYPES = {"search_steps": StepQuery}
RESPONSE_TYPES = {"search_steps": list[Step]}


@router.post("/steps/search")
async def search_steps(service: ServiceDep, caller: CallerDep, request: Request) -> Response:
    """Lists the steps of these jobs, running and ended. An unknown job has none."""
    asked = await decode_body(request, StepQuery)
    return json_response(service.steps.search(caller, asked.jobs))


@router.post("/jobs/{job}/steps/{step}/signal")
async def signal_step(
    service: ServiceDep, caller: CallerDep, job: str, step: int, number: int | None = None
) -> Response:
    """Sends a signal to a running step's tasks. Without a number, it kills them."""
    service.steps.send_signal(caller, job, step, number)
    return json_response(None)
