"""The API's routes for invitations, and for the machines that join with them."""

import logging
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, Request, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from shoal.controller.api.invitations import check_versions
from shoal.controller.web.dependencies import CallerDep, ServiceDep, json_response, read_body
from shoal.engines.ray.managed.addresses import check_addresses
from shoal.errors import ConfigError, InvalidArgument, Unauthenticated
from shoal.protocol.codec import decode
from shoal.protocol.joining import (
    SECRET_PREFIX,
    Admission,
    Invitation,
    JoinRequest,
    JoinToken,
    Machine,
    NewInvitation,
    Presence,
)
from shoal.resources import Resources
from shoal.util import clock

if TYPE_CHECKING:
    from shoal.controller.own_ray import OwnRay

T = TypeVar("T")

logger = logging.getLogger(__name__)

REQUEST_TYPES: dict[str, Any] = {"join": JoinRequest, "presence": Machine}
RESPONSE_TYPES: dict[str, Any] = {
    "invite": NewInvitation,
    "invitations": list[Invitation],
    "join": Admission,
    "presence": Presence,
}
_MAX_BODY_BYTES = 64 << 10

router = APIRouter(tags=["joining"])

_Bearer = Annotated[
    HTTPAuthorizationCredentials | None,
    Depends(HTTPBearer(scheme_name="HTTPBearer", auto_error=False)),
]


@router.post("/invitations", status_code=201)
async def invite(request: Request, caller: CallerDep, seconds: float = 86400) -> Response:
    """Creates an invitation for machines to join. Its token cannot be shown again."""
    caller.require_admin("invite a machine")
    own = _own_ray(request)
    secret, made = own.invitations.create(caller.name, seconds, clock.now())
    token = str(JoinToken(secret, own.fingerprint))
    return json_response(
        NewInvitation(made.id, own.address, token, made.expires, own.is_local), 201
    )


@router.get("/invitations")
async def invitations(request: Request, caller: CallerDep) -> Response:
    caller.require_admin("list invitations")
    return json_response(_own_ray(request).invitations.listed(clock.now()))


@router.delete("/invitations/{invitation}")
async def revoke_invitation(request: Request, caller: CallerDep, invitation: str) -> Response:
    """Lets no machine join with an invitation any more. Nodes that are in the cluster stay."""
    caller.require_admin("revoke an invitation")
    _own_ray(request).invitations.revoke(invitation, clock.now())
    return json_response(None)


@router.post("/join")
async def join(request: Request, bearer: _Bearer) -> Response:
    """Trades an invitation, sent in place of a user's token, for the credentials of Ray."""
    own, secret = _invited(request, bearer)
    asked = await _body(request, JoinRequest)
    own.invitations.check(secret, asked.machine, clock.now())
    check_versions(own.head.versions, asked.versions)
    check_addresses(asked.addresses)
    own.invitations.note_join(secret, asked.machine, clock.now())
    logger.info("node %s is joining", asked.machine.node)
    return json_response(own.head.admit(asked.addresses))


@router.post("/join/presence")
async def presence(
    request: Request, service: ServiceDep, bearer: _Bearer, leave: bool = False
) -> Response:
    """Tells a machine that has joined of its node. With `leave`, its workers are evicted first."""
    own, secret = _invited(request, bearer)
    name = own.invitations.node_of(secret, await _body(request, Machine))
    if (node := service.node_tracker.nodes.get(name)) is None:
        return json_response(Presence(is_up=False, has_workers=False))
    if leave:
        service.node_tracker.drain(name, force=True)
        await service.committer.committed()
    has_workers = service.scheduler.held_on(name) != Resources()
    return json_response(Presence(node.agent is not None or node.is_idle, has_workers))


def _invited(request: Request, bearer: _Bearer) -> tuple["OwnRay", str]:
    """Return the head and the caller's secret, or raise Unauthenticated if it is no invitation."""
    if bearer is None or not bearer.credentials.startswith(SECRET_PREFIX):
        raise Unauthenticated("an invitation's token is needed, from `shoal nodes invite`.")
    own = _own_ray(request)
    own.invitations.require_known(bearer.credentials)
    return own, bearer.credentials


def _own_ray(request: Request) -> "OwnRay":
    own: OwnRay | None = getattr(request.app.state, "own_ray", None)
    if own is None:
        raise ConfigError(
            "machines can join only a controller that was started with `shoal up --ray new`."
        )
    return own


async def _body(request: Request, kind: type[T]) -> T:
    """Decode a machine's request, which is small, and may be that of another release."""
    data = await read_body(request, _MAX_BODY_BYTES)
    try:
        return decode(data, kind)
    except ValueError as error:
        raise InvalidArgument(
            f"the request cannot be read: {error}. Install the controller's release of shoal."
        ) from None
