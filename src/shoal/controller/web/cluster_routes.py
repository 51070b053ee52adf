"""The API's routes for nodes, queues, usage, tokens and the config."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from shoal.controller.api.queue_shares import queue_shares
from shoal.controller.web.dependencies import NEEDS_TOKEN, TheCaller, TheService, answer
from shoal.protocol.api import LATEST_TIME

router = APIRouter(tags=["cluster"], dependencies=NEEDS_TOKEN)

Time = Annotated[float, Query(ge=0, le=LATEST_TIME)]


@router.get("/nodes")
async def nodes(service: TheService) -> Response:
    return answer(service.node_tracker.statuses())


@router.post("/nodes/{node}/label")
async def label(service: TheService, caller: TheCaller, node: str, label: str = "") -> Response:
    """An empty label takes the node's label away. Workers that are there go on."""
    caller.require_admin("label a node")
    service.node_tracker.label(node, label)
    await service.committer.committed()
    return answer(None)


@router.post("/nodes/{node}/drain")
async def drain(service: TheService, caller: TheCaller, node: str, force: bool = False) -> Response:
    """Place nothing more there, and move elastic jobs away; with `force`, the others too."""
    caller.require_admin("drain a node")
    service.node_tracker.drain(node, force=force)
    await service.committer.committed()
    return answer(None)


@router.post("/nodes/{node}/resume")
async def resume(service: TheService, caller: TheCaller, node: str) -> Response:
    caller.require_admin("resume a node")
    service.node_tracker.resume(node)
    await service.committer.committed()
    return answer(None)


@router.get("/queues")
async def queues(service: TheService, label: str = "") -> Response:
    """Every queue's share of the nodes with this label, parents first."""
    return answer(queue_shares(service.scheduler, label))


@router.get("/usage")
async def usage(service: TheService, since: Time = 0, until: Time = LATEST_TIME) -> Response:
    """CPU and GPU hours by user and queue, in the clock hours that overlap the period."""
    return answer(service.usage(since, until))


@router.get("/tokens")
async def users(service: TheService, caller: TheCaller) -> Response:
    caller.require_admin("list tokens")
    return answer(service.tokens.users())


@router.post("/tokens", status_code=201)
async def add_token(
    service: TheService, caller: TheCaller, user: str, admin: bool = False
) -> Response:
    """Answers with a new token, which cannot be shown again."""
    caller.require_admin("add a token")
    return answer(service.tokens.add(user, admin), 201)


@router.delete("/tokens")
async def revoke_tokens(service: TheService, caller: TheCaller, user: str) -> Response:
    """Revokes all of the user's tokens. Their jobs go on."""
    caller.require_admin("revoke a token")
    service.tokens.revoke(user)
    return answer(None)


@router.post("/reload")
async def reload(service: TheService, caller: TheCaller) -> Response:
    """Applies the config file as it is now, and answers with the keys that have no effect."""
    caller.require_admin("reload the config")
    config = service.reload()
    await service.committer.committed()
    return answer(config.ignored)
