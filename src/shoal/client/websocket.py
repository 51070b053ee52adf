"""The WebSocket that carries an exec's messages to a controller. Only execs load this module."""

import socket
import ssl
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.sync.client import connect

from shoal.client.transport import CONNECT_TIMEOUT, UNIX, connect_unix
from shoal.errors import Unavailable
from shoal.protocol import framing
from shoal.protocol.execs import SILENCE_TIMEOUT
from shoal.protocol.messages import Message


class WebSocketLink:
    """A `Link` to the route `path` of the server at `url`: HTTP, HTTPS or a Unix socket."""

    def __init__(
        self, url: str, path: str, headers: Mapping[str, str], tls: ssl.SSLContext | None
    ) -> None:
        is_unix = url.startswith(UNIX)
        parts = urlsplit("http://localhost" if is_unix else url)
        server = url if is_unix else parts.netloc
        self._cleanup = ExitStack()
        try:
            # With a socket of ours, the token follows no proxy variable and no redirect.
            if is_unix:
                connection = connect_unix(url)
            else:
                address = (parts.hostname, parts.port or (443 if tls else 80))
                connection = socket.create_connection(address, CONNECT_TIMEOUT)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.settimeout(None)
            self._socket = self._cleanup.enter_context(
                connect(
                    "ws" + parts.geturl().removeprefix("http") + path,
                    sock=connection,
                    unix=is_unix,
                    ssl=tls,
                    additional_headers=headers,
                    compression=None,
                    ping_interval=None,
                    open_timeout=CONNECT_TIMEOUT,
                    close_timeout=1,
                )
            )
        except InvalidStatus as error:
            raise Unavailable(
                f"{server} answered {error.response.status_code} to a WebSocket. A proxy "
                "must pass the Upgrade and Connection headers, and the controller must be of a "
                "release that has `shoal exec`."
            ) from None
        except (OSError, ValueError, WebSocketException) as error:
            raise Unavailable(f"cannot open a WebSocket to {server}: {error}.") from None

    def send(self, message: Message, payload: bytes = b"") -> None:
        try:
            self._socket.send(framing.pack(message, payload))
        except WebSocketException as error:
            raise ConnectionError(str(error)) from error

    def receive(self) -> tuple[Message, bytes]:
        try:
            return framing.unpack(self._socket.recv(SILENCE_TIMEOUT, decode=False))
        except WebSocketException as error:
            raise ConnectionError(str(error)) from error

    def close(self) -> None:
        # A polite close would wait for a send that a frozen controller holds up.
        with suppress(OSError):
            socket.socket.shutdown(self._socket.socket, socket.SHUT_RDWR)
        self._cleanup.close()
