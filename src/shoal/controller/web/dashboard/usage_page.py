"""The dashboard's page of usage, and its download as CSV."""

from datetime import date
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response

from shoal.controller.web.dashboard.authentication import VisitorDep, page
from shoal.controller.web.dashboard.period import Period, common_periods
from shoal.controller.web.dependencies import ServiceDep
from shoal.display.usage_report import Grouping, as_csv, grouped, total
from shoal.util import clock

router = APIRouter()


def _today() -> date:
    return date.fromtimestamp(clock.unix_now())


async def _period(
    _: VisitorDep,
    first: Annotated[str, Query(alias="from")] = "",
    last: Annotated[str, Query(alias="to")] = "",
    days: Annotated[int, Query(ge=1, le=10_000)] = 30,
) -> Period:
    return Period.parse(first, last, days, _today())


PeriodDep = Annotated[Period, Depends(_period)]


@router.get("/usage")
async def usage_list(
    request: Request, service: ServiceDep, _: VisitorDep, period: PeriodDep
) -> Response:
    usage, today = service.usage(*period.unix_times()), _today()
    return page(
        request,
        "usage.html",
        period=period,
        common=common_periods(today),
        earlier=period.neighbour(-1),
        later=period.neighbour(1) if period.last < today else None,
        usage=usage,
        by_user=grouped(usage, "user"),
        by_queue=grouped(usage, "queue"),
        total=total(usage),
    )


@router.get("/usage.csv")
async def usage_download(
    service: ServiceDep, _: VisitorDep, period: PeriodDep, by: Grouping | None = None
) -> Response:
    name = f"usage{f'-by-{by}' if by else ''}-{period.first}-to-{period.last}.csv"
    headers = {
        "Content-Disposition": f'attachment; filename="{name}"',
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-store",
    }
    return Response(as_csv(service.usage(*period.unix_times()), by), 200, headers, "text/csv")
