"""The dashboard's page of usage."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from shoal.controller.web.dashboard.authentication import VisitorDep, page
from shoal.controller.web.dependencies import ServiceDep
from shoal.protocol.api import LATEST_TIME
from shoal.util import clock

router = APIRouter()


@router.get("/usage")
async def usage_list(
    request: Request,
    service: ServiceDep,
    _: VisitorDep,
    days: Annotated[int, Query(ge=1, le=10_000)] = 30,
) -> Response:
    usage = service.usage(clock.unix_now() - days * 86400, LATEST_TIME)
    return page(request, "usage.html", usage=usage, days=days)
