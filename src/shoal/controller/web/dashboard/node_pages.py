"""The dashboard's pages of the nodes."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from shoal.controller.api.nodes import node_statuses
from shoal.controller.web.dashboard.authentication import VisitorDep, page
from shoal.controller.web.dependencies import ServiceDep

_PAGE_ROWS = 100

router = APIRouter()


@router.get("/nodes")
async def node_list(
    request: Request, service: ServiceDep, _: VisitorDep, skip: Annotated[int, Query(ge=0)] = 0
) -> Response:
    nodes = node_statuses(service.node_tracker, service.committer)[skip:]
    next_page = len(nodes) > _PAGE_ROWS and f"?skip={skip + _PAGE_ROWS}"
    return page(request, "nodes.html", nodes=nodes[:_PAGE_ROWS], next_page=next_page)
