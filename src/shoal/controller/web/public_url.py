"""The address at which people reach the controller through a reverse proxy."""

import re
from dataclasses import dataclass
from typing import Self

from starlette.types import ASGIApp, Receive, Scope, Send

from shoal.errors import InvalidArgument

_URL = re.compile(r"(https?)://[^/?#\s]+((?:/[\w~-][\w.~-]*)*)/?", re.ASCII | re.IGNORECASE)
# Under one of these, a path with the prefix could not be told from a path without it.
_OWN_PATHS = re.compile(
    r"/(?:api(?:/v1.*)?|jobs.*|nodes|usage|docs|static|health|metrics|sign-in|sign-out|openapi.json)"
)


@dataclass(frozen=True)
class PublicUrl:
    """What the pages need of the public address: its path, such as "/shoal", and its scheme."""

    prefix: str = ""
    is_https: bool = False

    @classmethod
    def parse(cls, url: str) -> Self:
        if (match := _URL.fullmatch(url)) is None:
            raise InvalidArgument(
                f"--public-url {url!r} cannot be used. Give the address that people type, as in "
                "https://lab.example/shoal, with only letters, digits and . _ ~ - in its path."
            )
        if _OWN_PATHS.fullmatch(match[2]):
            raise InvalidArgument(
                f"--public-url cannot have the path {match[2]}, which shoal uses itself. Choose "
                "another, such as /shoal."
            )
        return cls(match[2], match[1].lower() == "https")


class StripPrefix:
    """ASGI middleware that removes the public prefix from a path, if the proxy has left it on.

    It removes a trailing slash too, for which the router would redirect to a path with no prefix.
    """

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app, self._prefix = app, prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"].rstrip("/")
        if f"{path}/".startswith(f"{self._prefix}/"):
            path = path.removeprefix(self._prefix)
        await self._app({**scope, "path": path or "/"}, receive, send)
