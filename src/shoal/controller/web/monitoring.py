"""The routes for Prometheus and for health checks."""

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST

from shoal.controller.web.dependencies import NEEDS_TOKEN, TheService, answer
from shoal.errors import Unavailable

router = APIRouter(tags=["monitoring"])


@router.head("/health", include_in_schema=False)
@router.get("/health")
async def health(service: TheService) -> Response:
    """Needs no token. Answers 503 while the job database cannot be written."""
    if not service.committer.is_writable:
        raise Unavailable("the job database cannot be written. The controller's log says why.")
    return answer({"status": "ok"})


@router.get("/metrics", dependencies=NEEDS_TOKEN)
async def metrics(service: TheService) -> Response:
    """In the text format of Prometheus."""
    return Response(service.metrics.text(), media_type=CONTENT_TYPE_LATEST)
