"""The API's OpenAPI document, and the page that displays it.

FastAPI supplies the routes and their parameters. The bodies are msgspec types, which FastAPI does
not know, so their schemas are added here.
"""

import json
import shlex
from functools import cache
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from msgspec import to_builtins
from msgspec.json import schema_components

from shoal.controller.web import control_routes, job_body, join_routes, sign_in_routes, step_routes
from shoal.controller.web.dashboard.authentication import page
from shoal.controller.web.dependencies import json_response
from shoal.controller.web.job_body import NamedResources
from shoal.controller.web.public_url import PublicUrl
from shoal.protocol import api
from shoal.protocol.search import Matches, Search
from shoal.protocol.site import SiteInfo
from shoal.records.job_files import FileRequest
from shoal.records.jobs import Event, JobSpec
from shoal.records.metrics import Series
from shoal.records.scheduling import Why
from shoal.resources import Resources

_INTRODUCTION = (
    "Send a token as `Authorization: Bearer TOKEN`. Times are Unix seconds, and sizes are bytes. "
    "A refusal has a status from 400 up, and says why in `error`. Later releases may add fields. "
    "Fields that a record does not have are ignored, except in a job's `resources`.\n\n"
    f"While the controller cannot write its database, a `{api.WARNING_HEADER}` header says so. "
    f"`{api.PREFIX}/jobs/{{job}}/exec` is a WebSocket, with the same token, on which a job's owner "
    "runs a command inside it. The manual's page on terminals lists its messages."
)
_REQUEST_TYPES: dict[str, Any] = {
    "upload": bytes,
    "fetch": FileRequest,
    "submit": JobSpec,
    "admission": JobSpec,
    "rerun": api.Rerun,
    "search": Search,
    "watch": api.Watch,
}
# A route that is not listed returns null, and a string is the media type of text.
_RESPONSE_TYPES: dict[str, Any] = {
    **dict.fromkeys(["upload", "submit", "add_token"], str),
    "watch": bytes,
    "fetch": bytes,
    "metrics": "text/plain",
    "usage_csv": "text/csv",
    "jobs": list[api.JobStatus],
    "status": api.JobStatus,
    "elements": list[api.JobStatus],
    "rerun": api.Resubmitted,
    "search": Matches,
    "why": Why,
    "usage_history": list[api.UsagePoint],
    "logged_metrics": list[Series],
    "events": list[Event],
    "nodes": list[api.NodeStatus],
    "queues": list[api.QueueShare],
    "site": SiteInfo,
    "usage": list[api.Usage],
    "users": list[api.UserStatus],
    "reload": list[str],
    "health": dict[str, str],
}
_REQUEST_TYPES |= control_routes.REQUEST_TYPES
_RESPONSE_TYPES |= control_routes.RESPONSE_TYPES
_REQUEST_TYPES |= join_routes.REQUEST_TYPES
_RESPONSE_TYPES |= join_routes.RESPONSE_TYPES | sign_in_routes.RESPONSE_TYPES
_REQUEST_TYPES |= step_routes.REQUEST_TYPES
_RESPONSE_TYPES |= step_routes.RESPONSE_TYPES

router = APIRouter()


@router.get("/openapi.json")
async def document(request: Request) -> Response:
    return json_response(describe(request.app))


@router.get("/docs")
async def api_page(request: Request) -> Response:
    state = request.app.state
    # Behind a proxy, the request's own address may be one that the reader cannot reach.
    is_proxied = state.public != PublicUrl()
    address = (state.url if is_proxied else str(request.base_url)).rstrip("/")
    return page(
        request,
        "api.html",
        document=describe(request.app),
        jobs_url=shlex.quote(f"{address}{api.PREFIX}/jobs"),
        example=shlex.quote(json.dumps(job_body.EXAMPLE)),
    )


@cache
def describe(app: FastAPI) -> dict[str, Any]:
    """Build the app's OpenAPI document, with the schemas of requests and responses."""
    found = get_openapi(
        title="shoal", version=version("shoal"), description=_INTRODUCTION, routes=app.routes
    )
    if prefix := app.state.public.prefix:
        found["servers"] = [{"url": prefix}]
    named = (None, api.Refusal, NamedResources, *_REQUEST_TYPES.values(), *_RESPONSE_TYPES.values())
    kinds = [kind for kind in named if not isinstance(kind, str)]
    schemas, records = schema_components(kinds, ref_template="#/components/schemas/{name}")
    found["components"]["schemas"] = records
    _describe_job(records)
    for record in records.values():
        for field in record.get("properties", {}).values():
            # Releases of msgspec differ in where they put null.
            field.get("anyOf", []).sort(key=lambda choice: choice == {"type": "null"})

    def content(kind: Any) -> dict[str, Any]:
        if isinstance(kind, str):
            return {kind: {"schema": {"type": "string"}}}
        if kind is bytes:
            return {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
        return {"application/json": {"schema": schemas[kinds.index(kind)]}}

    for operation in (each for methods in found["paths"].values() for each in methods.values()):
        name, success = operation["operationId"], min(operation["responses"])
        operation["responses"] = {
            success: {"description": "Done", "content": content(_RESPONSE_TYPES.get(name))},
            "default": {"description": "Refused", "content": content(api.Refusal)},
        }
        if name in _REQUEST_TYPES:
            operation["requestBody"] = {"required": True, "content": content(_REQUEST_TYPES[name])}
    return found


def _describe_job(records: dict[str, Any]) -> None:
    """Add what the type of a submitted job does not say: its fields' meanings and other forms."""
    for name, descriptions in job_body.DESCRIPTIONS.items():
        for field, text in descriptions.items():
            records[name]["properties"][field]["description"] = text
    spec = records["JobSpec"]
    spec["description"] = "A job to submit: a command, and the workers that run it."
    spec["examples"] = [job_body.EXAMPLE]
    resources = spec["properties"]["resources"]
    named = {"$ref": "#/components/schemas/NamedResources"}
    resources["anyOf"] = [named, {"$ref": resources.pop("$ref")}]
    resources["default"] = to_builtins(NamedResources())
    for item, title in zip(records["Resources"]["prefixItems"], Resources._fields, strict=True):
        item["title"] = title
    records["Resources"]["description"] = (
        "An amount as a list: thousandths of a CPU, bytes of memory, and GPUs."
    )
