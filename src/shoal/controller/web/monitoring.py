"""The routes for Prometheus and for health checks."""

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST

from shoal.controller.web.dependencies import NEEDS_TOKEN, ServiceDep, json_response
from shoal.errors import Unavailable

router = APIRouter(tags=["monitoring"])


@router.head("/health", include_in_schema=False)
@router.get("/health")
async def health(service: ServiceDep) -> Response:
    """Reports whether the controller is healthy: 503 while the job database cannot be written.

    It needs no token.
    """
    if not service.committer.is_writable:
        raise Unavailable("the job database cannot be written. The controller's log says why.")
    return json_response({"status": "ok"})


@router.get("/metrics", dependencies=NEEDS_TOKEN)
async def metrics(service: ServiceDep) -> Response:
    """Returns the metrics in the Prometheus text format."""
    return Response(service.metrics.text(), media_type=CONTENT_TYPE_LATEST)
