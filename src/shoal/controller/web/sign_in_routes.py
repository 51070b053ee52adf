"""The API's route that lets a user of the Unix socket sign in to the dashboard."""

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from shoal.controller.web.dependencies import NEEDS_TOKEN, json_response, service_of
from shoal.controller.web.unix_socket import peer_uid
from shoal.errors import InvalidArgument


class SignInCode(Struct, frozen=True):
    """A code that signs in once, and the address of the dashboard that takes it."""

    url: str
    code: str


RESPONSE_TYPES = {"add_sign_in_code": SignInCode}

router = APIRouter(tags=["cluster"], dependencies=NEEDS_TOKEN)


@router.post("/sign-in-codes", status_code=201)
async def add_sign_in_code(request: Request) -> Response:
    """Returns the dashboard's address, and a code that signs the calling Unix account in once."""
    uid = peer_uid(request)
    if uid is None or "authorization" in request.headers:
        raise InvalidArgument(
            "you have a token, so sign in to the dashboard with that. A code is for those who "
            "use SHOAL_ADDRESS=unix:PATH without one."
        )
    code = service_of(request).tokens.sign_in_code(uid)
    return json_response(SignInCode(request.app.state.url, code), 201)
