"""What the HTTP routes share: FastAPI dependencies, request bodies and JSON responses."""

from collections.abc import AsyncIterator
from typing import Annotated, TypeVar

from fastapi import Depends, Request, Response
from fastapi.security import HTTPBearer
from starlette.requests import ClientDisconnect

from shoal.controller.api.access import Caller
from shoal.controller.service import Service
from shoal.controller.web.unix_socket import peer_uid
from shoal.errors import InvalidArgument
from shoal.protocol.codec import decode, encode
from shoal.util.units import format_size

T = TypeVar("T")

# Enough for the longest command and environment, with every character escaped.
MAX_BODY_BYTES = 32 << 20


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


# These are coroutines because FastAPI would run plain functions in another thread.
async def _service(request: Request) -> Service:
    return service_of(request)


class _Authentication(HTTPBearer):
    """The dependency that identifies a request's caller, and makes that `request.user`."""

    async def __call__(self, request: Request) -> Caller:  # type: ignore[override]
        given = await super().__call__(request)
        token = given.credentials if given else None
        caller = service_of(request).tokens.identify(token, peer_uid(request))
        request.scope["user"] = caller
        return caller


_caller = _Authentication(scheme_name="HTTPBearer", auto_error=False)

# A dependency is slow to solve, so the busiest routes use `service_of` and `request.user`.
ServiceDep = Annotated[Service, Depends(_service)]
CallerDep = Annotated[Caller, Depends(_caller)]
NEEDS_TOKEN = [Depends(_caller)]


async def body_chunks(request: Request) -> AsyncIterator[bytes]:
    """Yield the request's body in chunks, as it arrives."""
    try:
        async for chunk in request.stream():
            yield chunk
    except ClientDisconnect:
        raise InvalidArgument("the request ended early") from None


async def read_body(request: Request, limit: int) -> bytearray:
    """Return the request's whole body, or raise InvalidArgument if it is over `limit` bytes."""
    data = bytearray()
    async for chunk in body_chunks(request):
        data += chunk
        if len(data) > limit:
            raise InvalidArgument(f"the request's body is larger than {format_size(limit)}")
    return data


async def decode_body(request: Request, kind: type[T]) -> T:
    """Decode the request's JSON body as `kind`. An empty body counts as `{}`."""
    data = await read_body(request, MAX_BODY_BYTES)
    try:
        return decode(data or b"{}", kind)
    except ValueError as error:
        raise InvalidArgument(f"the request's body cannot be used: {error}") from None


def json_response(record: object, status: int = 200) -> Response:
    return Response(encode(record), status, media_type="application/json")
