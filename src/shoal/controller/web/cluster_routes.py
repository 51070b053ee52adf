"""The API's routes for nodes, queues, usage, tokens and the config."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from shoal.controller.api.access import Caller
from shoal.controller.api.nodes import node_statuses
from shoal.controller.api.queue_shares import with_labelled_shares
from shoal.controller.service import Service
from shoal.controller.web.dependencies import (
    NEEDS_TOKEN,
    CallerDep,
    ServiceDep,
    json_response,
)
from shoal.controller.web.job_body import read_spec
from shoal.display.usage_report import Grouping, as_csv, grouped
from shoal.errors import Unavailable
from shoal.protocol.api import LATEST_TIME

router = APIRouter(tags=["cluster"], dependencies=NEEDS_TOKEN)

Time = Annotated[float, Query(ge=0, le=LATEST_TIME)]


@asynccontextmanager
async def _admin_change(service: Service, caller: Caller, action: str) -> AsyncIterator[None]:
    """Run a block that changes the cluster, if the caller is an admin and it can be stored.

    The block stores its own change or raises. Once it has, the request has succeeded, even if its
    consequences for jobs must wait for the disk.
    """
    caller.require_admin(action)
    await service.committer.require_writable()
    yield
    with suppress(Unavailable):
        await service.committer.committed()


@router.get("/nodes")
async def nodes(service: ServiceDep) -> Response:
    """Lists the nodes, with what they have and what jobs hold of it."""
    return json_response(node_statuses(service.node_tracker, service.committer))


@router.post("/nodes/{node}/label")
async def label(service: ServiceDep, caller: CallerDep, node: str, label: str = "") -> Response:
    """Sets a node's label. An empty label removes it. Workers on the node keep running."""
    async with _admin_change(service, caller, "label a node"):
        service.node_tracker.label(node, label)
    return json_response(None)


@router.post("/nodes/{node}/drain")
async def drain(
    service: ServiceDep, caller: CallerDep, node: str, force: bool = False, reason: str = ""
) -> Response:
    """Stops placing workers on a node, and evicts elastic jobs from it; with `force`, all jobs.

    All users see the `reason` until the node is resumed.
    """
    async with _admin_change(service, caller, "drain a node"):
        service.node_tracker.drain(node, force=force, reason=reason)
    return json_response(None)


@router.post("/nodes/{node}/resume")
async def resume(service: ServiceDep, caller: CallerDep, node: str) -> Response:
    """Lets a drained node run workers again."""
    async with _admin_change(service, caller, "resume a node"):
        service.node_tracker.resume(node)
    return json_response(None)


@router.get("/queues")
async def queues(service: ServiceDep, label: str = "") -> Response:
    """Returns every queue's share of the nodes with this label, parents first.

    With no label, these are the nodes that have none, and `labelled` has the queue's other shares.
    """
    return json_response(with_labelled_shares(service.committer.shown.scheduler, label))


@router.get("/site")
async def site(service: ServiceDep, caller: CallerDep) -> Response:
    """Returns the leaf queues with their limits, the nodes, and the config's named destinations."""
    return json_response(service.site(caller))


@router.post("/admission")
async def admission(service: ServiceDep, caller: CallerDep, request: Request) -> Response:
    """Refuses a job that its queue or the nodes could not take, and submits nothing."""
    spec = await read_spec(request)
    service.scheduler.admit("0", 0, caller.name, spec, caller.groups, caller.is_admin)
    return json_response(None)


@router.get("/usage")
async def usage(
    service: ServiceDep, since: Time = 0, until: Time = LATEST_TIME, by: Grouping | None = None
) -> Response:
    """Returns CPU and GPU hours by user and queue, in the clock hours that overlap the period.

    With `by`, it returns a total for each user or each queue, in which the other name is empty.
    """
    return json_response(grouped(service.usage(since, until), by))


@router.get("/usage.csv")
async def usage_csv(
    service: ServiceDep, since: Time = 0, until: Time = LATEST_TIME, by: Grouping | None = None
) -> Response:
    """Returns the same as CSV. A name that a spreadsheet would take for a formula follows a `'`."""
    return Response(as_csv(service.usage(since, until), by), media_type="text/csv")


@router.get("/tokens")
async def users(service: ServiceDep, caller: CallerDep) -> Response:
    """Lists the users who have a token."""
    caller.require_admin("list tokens")
    return json_response(service.tokens.users())


@router.post("/tokens", status_code=201)
async def add_token(
    service: ServiceDep, caller: CallerDep, user: str, admin: bool = False
) -> Response:
    """Creates a token for the user and returns it. It cannot be shown again."""
    async with _admin_change(service, caller, "add a token"):
        token = service.tokens.add(user, admin)
    return json_response(token, 201)


@router.delete("/tokens")
async def revoke_tokens(service: ServiceDep, caller: CallerDep, user: str) -> Response:
    """Revokes all of the user's tokens. Their jobs keep running."""
    async with _admin_change(service, caller, "revoke a token"):
        service.tokens.revoke(user)
    return json_response(None)


@router.post("/reload")
async def reload(service: ServiceDep, caller: CallerDep) -> Response:
    """Reads the config file again and applies it. Returns the keys that have no effect."""
    async with _admin_change(service, caller, "reload the config"):
        config = service.reload()
    return json_response(config.ignored)
