"""The routes, put together."""

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from shoal.controller.service import Service
from shoal.controller.web import cluster_routes, job_routes
from shoal.controller.web.exchange import refuse
from shoal.errors import ShoalError
from shoal.protocol.api import PREFIX


def make_app(service: Service) -> FastAPI:
    app = FastAPI(title="shoal", openapi_url=None)
    app.state.service = service
    app.include_router(job_routes.router, prefix=PREFIX)
    app.include_router(job_routes.uploads, prefix=PREFIX)
    app.include_router(cluster_routes.router, prefix=PREFIX)
    for kind in (ShoalError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, refuse)
    return app
