"""The routes, put together, and errors as answers."""

from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from shoal.controller.service import Service
from shoal.controller.web import cluster_routes, job_routes, monitoring, openapi
from shoal.controller.web.dashboard import authentication, routes
from shoal.controller.web.dependencies import answer
from shoal.display.pages import STATIC
from shoal.errors import ShoalError, Unauthenticated
from shoal.protocol.api import PREFIX, STATUS_CODES, Refusal

_FOR_PROGRAMS = ("/api/", "/health", "/metrics")


def make_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None, generate_unique_id_function=lambda route: route.name)
    app.state.service = service
    for router in (job_routes.router, job_routes.uploads, cluster_routes.router):
        app.include_router(router, prefix=PREFIX)
    app.include_router(monitoring.router)
    for router in (routes.router, authentication.router, openapi.router):
        app.include_router(router, include_in_schema=False)
    app.mount("/static", StaticFiles(directory=STATIC))
    for kind in (ShoalError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _refuse)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    status, message = _explain(error)
    if request.url.path.startswith(_FOR_PROGRAMS):
        response = answer(Refusal(message), status)
        if isinstance(error, Unauthenticated):
            response.headers["WWW-Authenticate"] = "Bearer"
        return response
    if isinstance(error, Unauthenticated):
        return authentication.ask_to_sign_in(request)
    heading = HTTPStatus(status).phrase
    detail = "" if message == heading else message
    return authentication.page(request, "refusal.html", status, heading=heading, message=detail)


def _explain(error: Exception) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, RequestValidationError):
        return 400, "; ".join(f"{fault['loc'][1]}: {fault['msg']}" for fault in error.errors())
    known = (STATUS_CODES[kind] for kind in type(error).__mro__ if kind in STATUS_CODES)
    return next(known, 500), str(error)
