"""HTTP requests to one server, over connections that are kept open and that threads share.

This uses `http.client`, since any other HTTP library takes longer to import than a command to run.
It ignores the proxy variables: a proxy that is meant for the internet must not see the token.
"""

import os
import select
import socket
import ssl
import time
from collections.abc import Mapping
from contextlib import suppress
from http.client import (
    HTTPConnection,
    HTTPException,
    HTTPMessage,
    HTTPSConnection,
    IncompleteRead,
    InvalidURL,
)
from typing import IO, TYPE_CHECKING, NamedTuple
from urllib.parse import quote, urlencode, urlsplit

if TYPE_CHECKING:
    from shoal.protocol.execs import Link

CONNECT_TIMEOUT = 10.0
UNIX = "unix:"  # begins an address that is the path of a Unix socket

# A connection that has been idle for longer is not reused, since a proxy may be about to close it.
_LONGEST_IDLE = 5.0
_LONGEST_TARGET = 1 << 16
_UPLOAD_BLOCK = 1 << 16


class CannotConnect(Exception):
    """No connection could be made, so the server has not seen the request."""


class NoAnswer(Exception):
    """The server may have received the request, but its answer did not arrive whole."""


class Response(NamedTuple):
    status: int
    headers: HTTPMessage
    body: bytes


def normal_url(text: str) -> str:
    """Return an HTTP or HTTPS URL as ASCII, with only its scheme, host, port and path.

    Raises ValueError if `text` is no such URL.
    """
    url = urlsplit(text)
    host = url.hostname or ""
    if url.scheme not in ("http", "https") or not host or " " in host or not text.isprintable():
        raise ValueError(text)
    host = f"[{host}]" if ":" in host else host.encode("idna").decode()
    port = "" if url.port is None else f":{url.port}"
    return f"{url.scheme}://{host}{port}{quote(url.path, safe='/%:@!$&()*+,;=').rstrip('/')}"


def connect_unix(address: str) -> socket.socket:
    """Return a connection to the socket at an address that begins with `UNIX`."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(CONNECT_TIMEOUT)
        connection.connect(address.removeprefix(UNIX))
    except OSError:
        connection.close()
        raise
    return connection


class Transport:
    """A pool of connections to the server at `url`, with TLS if a context is given.

    A request is sent once, and never repeated. It fails if the server is silent for `timeout`.
    """

    def __init__(
        self, url: str, headers: Mapping[str, str], tls: ssl.SSLContext | None, timeout: float
    ) -> None:
        self.url = url
        self._is_unix = url.startswith(UNIX)
        self._parts = urlsplit("http://localhost" if self._is_unix else url)
        self.netloc = url if self._is_unix else self._parts.netloc
        self._headers, self._tls, self._timeout = headers, tls, timeout
        # Each with the time of its last use. Threads need no lock to pop and append.
        self._idle: list[tuple[HTTPConnection, float]] = []
        self._is_closed = False

    def websocket(self, path: str) -> "Link":
        """Open a WebSocket to a path on this server, with the same headers and TLS."""
        from shoal.client.websocket import WebSocketLink  # slow to load

        return WebSocketLink(self.url, path, self._headers, self._tls)

    def close(self) -> None:
        """Close the idle connections now, and each of the others when its request ends."""
        self._is_closed = True
        with suppress(IndexError):
            while True:
                self._idle.pop()[0].close()

    def request(
        self, method: str, path: str, query: Mapping[str, object], body: bytes | IO[bytes] | None
    ) -> Response:
        """Send a request, and return the answer. A query's values that are None are left out.

        Raises ValueError if the request cannot be written as HTTP.
        """
        target = self._target(path, query)
        connection = self._idle_connection() or self._connect()
        is_reusable = False
        try:
            is_sent = self._send(connection, method, target, body)
            with connection.getresponse() as reply:
                response = Response(reply.status, reply.headers, reply.read())
            is_reusable = is_sent and not reply.will_close
        except (OSError, HTTPException) as error:
            raise NoAnswer(_cause(error)) from error
        finally:
            if is_reusable and not self._is_closed:
                self._idle.append((connection, time.monotonic()))
            else:
                connection.close()
        return response

    def _target(self, path: str, query: Mapping[str, object]) -> str:
        given = {
            name: str(value).lower() if isinstance(value, bool) else value
            for name, value in query.items()
            if value is not None
        }
        target = self._parts.path + path + (f"?{urlencode(given, doseq=True)}" if given else "")
        if len(target) > _LONGEST_TARGET:
            raise ValueError("URL too long")
        return target

    def _send(
        self, connection: HTTPConnection, method: str, target: str, body: bytes | IO[bytes] | None
    ) -> bool:
        """Write a request, and return whether the server took all of it."""
        headers = dict(self._headers)
        if not (body is None or isinstance(body, bytes)):
            headers["Content-Length"] = str(body.seek(0, os.SEEK_END))
            body.seek(0)
        try:
            connection.request(method, target, body, headers)
        except (ConnectionError, ssl.SSLError):
            return False  # a server that refuses an upload may answer and close before its end
        return True

    def _idle_connection(self) -> HTTPConnection | None:
        while True:
            try:
                connection, last_used = self._idle.pop()
            except IndexError:
                return None
            # An idle connection is readable only if the server has closed it.
            poll = select.poll()
            poll.register(connection.sock, select.POLLIN)
            if time.monotonic() - last_used < _LONGEST_IDLE and not poll.poll(0):
                return connection
            connection.close()

    def _connect(self) -> HTTPConnection:
        try:
            if self._tls is None:
                connection = HTTPConnection(self._parts.netloc, timeout=CONNECT_TIMEOUT)
            else:
                connection = HTTPSConnection(
                    self.netloc, timeout=CONNECT_TIMEOUT, context=self._tls
                )
        except InvalidURL as error:
            raise ValueError(str(error)) from None
        connection.blocksize = _UPLOAD_BLOCK
        try:
            if self._is_unix:
                connection.sock = connect_unix(self.url)
            else:
                connection.connect()
        except OSError as error:
            connection.close()
            raise CannotConnect(str(error)) from error
        connection.sock.settimeout(self._timeout)
        return connection


def _cause(error: OSError | HTTPException) -> str:
    if isinstance(error, IncompleteRead):
        return "the connection closed in the middle of the answer"
    if isinstance(error, OSError):
        return str(error)
    # The error's own text would be whatever the server sent.
    return "what it sent is not HTTP"
