"""What all routes share: who calls, and records in and out."""

from collections.abc import AsyncIterator
from typing import Annotated, TypeVar

from fastapi import Depends, Request, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.requests import ClientDisconnect

from shoal.controller.api.access import Caller
from shoal.controller.service import Service
from shoal.errors import InvalidArgument
from shoal.protocol.codec import decode, encode
from shoal.util.units import format_size

T = TypeVar("T")

# Room for the longest command and environment, with every character escaped.
MAX_BODY_BYTES = 32 << 20

_bearer = HTTPBearer(auto_error=False)


# These are coroutines because FastAPI would run plain functions in another thread.
async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _caller(
    request: Request, given: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]
) -> Caller:
    return (await _service(request)).tokens.identify(given.credentials if given else None)


TheService = Annotated[Service, Depends(_service)]
TheCaller = Annotated[Caller, Depends(_caller)]
NEEDS_TOKEN = [Depends(_caller)]


async def pieces(request: Request) -> AsyncIterator[bytes]:
    try:
        async for piece in request.stream():
            yield piece
    except ClientDisconnect:
        raise InvalidArgument("the request ended early") from None


async def content(request: Request, limit: int) -> bytearray:
    data = bytearray()
    async for piece in pieces(request):
        data += piece
        if len(data) > limit:
            raise InvalidArgument(f"the request's body is larger than {format_size(limit)}")
    return data


async def body(request: Request, kind: type[T]) -> T:
    data = await content(request, MAX_BODY_BYTES)
    try:
        return decode(data or b"{}", kind)
    except ValueError as error:
        raise InvalidArgument(f"the request's body cannot be used: {error}") from None


def answer(record: object, status: int = 200) -> Response:
    return Response(encode(record), status, media_type="application/json")
