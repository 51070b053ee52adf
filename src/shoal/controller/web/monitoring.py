"""The routes for Prometheus and for health checks, and the warning header of every response."""

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shoal.controller.storage.committer import CANNOT_WRITE
from shoal.controller.web.dependencies import NEEDS_TOKEN, ServiceDep, json_response
from shoal.errors import Unavailable
from shoal.protocol.api import WARNING_HEADER

router = APIRouter(tags=["monitoring"])


class WarnWhileUnwritable:
    """ASGI middleware that adds a warning to each response while the database cannot be written."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        committer = scope["app"].state.service.committer

        async def send_with_warning(message: Message) -> None:
            if message["type"] == "http.response.start" and not committer.is_writable:
                MutableHeaders(scope=message)[WARNING_HEADER] = CANNOT_WRITE
            await send(message)

        await self._app(scope, receive, send_with_warning)


@router.head("/health", include_in_schema=False)
@router.get("/health")
async def health(service: ServiceDep) -> Response:
    """Reports whether the controller is healthy: 503 while the job database cannot be written.

    It needs no token.
    """
    if not service.committer.is_writable:
        raise Unavailable(CANNOT_WRITE)
    return json_response({"status": "ok"})


@router.get("/metrics", dependencies=NEEDS_TOKEN)
async def metrics(service: ServiceDep) -> Response:
    """Returns the metrics in the Prometheus text format."""
    return Response(service.metrics.text(), media_type=CONTENT_TYPE_LATEST)
