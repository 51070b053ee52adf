"""The FastAPI application: its routers, and the conversion of errors into HTTP responses."""

from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from shoal.controller.service import Service
from shoal.controller.web import (
    cluster_routes,
    control_routes,
    exec_routes,
    file_routes,
    job_routes,
    join_routes,
    monitoring,
    openapi,
    search_routes,
    sign_in_routes,
    step_routes,
)
from shoal.controller.web.dashboard import authentication, routes
from shoal.controller.web.dependencies import json_response
from shoal.controller.web.public_url import PublicUrl, StripPrefix
from shoal.display.pages import STATIC
from shoal.errors import ShoalError, Unauthenticated
from shoal.protocol.api import PREFIX, STATUS_CODES, Refusal

_API_PATHS = ("/api/", "/health", "/metrics")


def make_app(service: Service, public: PublicUrl | None = None, url: str = "") -> FastAPI:
    """Return the application. `url` is the address at which people find the dashboard."""
    app = FastAPI(openapi_url=None, generate_unique_id_function=lambda route: route.name)
    app.router.redirect_slashes = False
    app.state.service, app.state.public = service, public or PublicUrl()
    app.state.url = url
    app.add_middleware(monitoring.WarnWhileUnwritable)
    app.add_middleware(StripPrefix, prefix=app.state.public.prefix)
    for router in (job_routes.router, job_routes.uploads, cluster_routes.router):
        app.include_router(router, prefix=PREFIX)
    app.include_router(search_routes.router, prefix=PREFIX)
    app.include_router(sign_in_routes.router, prefix=PREFIX)
    app.include_router(join_routes.router, prefix=PREFIX)
    app.include_router(file_routes.router, prefix=PREFIX)
    app.include_router(step_routes.router, prefix=PREFIX)
    app.include_router(exec_routes.router, prefix=PREFIX)
    app.router.add_websocket_route("/{path:path}", exec_routes.refuse)
    app.include_router(control_routes.router, prefix=PREFIX)
    app.include_router(monitoring.router)
    for router in (routes.router, authentication.router, openapi.router):
        app.include_router(router, include_in_schema=False)
    app.mount("/static", StaticFiles(directory=STATIC))
    for kind in (ShoalError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _error_response)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    """Return the response for an error: JSON on the API's paths, and otherwise a page."""
    status, message = _status_and_message(error)
    if request.url.path.startswith(_API_PATHS):
        response = json_response(Refusal(message), status)
        if isinstance(error, Unauthenticated):
            response.headers["WWW-Authenticate"] = "Bearer"
        return response
    if isinstance(error, Unauthenticated):
        return authentication.redirect_to_sign_in(request)
    heading = HTTPStatus(status).phrase
    detail = "" if message == heading else message
    return authentication.page(request, "refusal.html", status, heading=heading, message=detail)


def _status_and_message(error: Exception) -> tuple[int, str]:
    """Return the HTTP status and the message for an error."""
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, RequestValidationError):
        return 400, "; ".join(f"{fault['loc'][1]}: {fault['msg']}" for fault in error.errors())
    known = (STATUS_CODES[kind] for kind in type(error).__mro__ if kind in STATUS_CODES)
    return next(known, 500), str(error)
