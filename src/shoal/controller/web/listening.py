"""The HTTP API's listening socket and TLS settings."""

import ipaddress
import re
import socket
import ssl
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from shoal.controller.listener import listen
from shoal.controller.sessions.launch import ApiForJobs
from shoal.controller.web.public_url import PublicUrl
from shoal.errors import InvalidArgument, Unavailable
from shoal.protocol.home import ApiAddress

# A certificate's file may hold its key too, which no job may be given.
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[\w\s+/=]+-----END CERTIFICATE-----")


@dataclass(frozen=True, kw_only=True)
class ListenOptions:
    """Where the HTTP API listens, and with which certificate.

    An address other than loopback needs either TLS or `insecure`.
    """

    host: str
    port: int
    cert: Path | None = None
    key: Path | None = None
    insecure: bool = False
    public: PublicUrl | None = None
    public_url: str | None = None  # `public` as it was typed
    unix_socket: Path | None = None

    def tls(self) -> ssl.SSLContext | None:
        """Return the server's TLS context, or None if no certificate was given."""
        if self.cert is None and self.key is None:
            return None
        if self.cert is None or self.key is None:
            raise InvalidArgument("TLS needs both --cert and --key.")
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(self.cert, self.key, password="")
        except OSError as error:
            raise InvalidArgument(
                f"cannot use --cert {self.cert} with --key {self.key}: {error.strerror}. Give a "
                "PEM certificate and its own key, without a passphrase."
            ) from None
        return context

    def bind(self, previous: ApiAddress | None) -> socket.socket:
        """Open the listening socket.

        For port 0 the previous controller's port is tried first, so that its clients can reconnect.
        """
        try:
            *_, address = socket.getaddrinfo(self.host, 0, type=socket.SOCK_STREAM)[0]
        except (OSError, ValueError) as error:
            raise InvalidArgument(f"--host {self.host!r} is not an address: {error}.") from None
        host = str(address[0])
        if not (ipaddress.ip_address(host).is_loopback or self.cert or self.insecure):
            raise InvalidArgument(
                f"on {self.host} tokens would cross the network in the clear. Give --cert and "
                "--key for TLS, or --insecure if you trust the network."
            )
        if self.port == 0 and previous is not None:
            with suppress(OSError):
                return listen(host, urlsplit(previous.url).port or 0)
        try:
            return listen(host, self.port)
        except OSError as error:
            raise Unavailable(
                f"cannot listen on {self.host} port {self.port}: {error.strerror}. Give another "
                "--host or --port; --port 0 picks a free one."
            ) from None

    def for_jobs(self, listener: socket.socket, host: str) -> ApiForJobs:
        """Return how jobs reach `listener`. `host` is this machine's address for the nodes."""
        certificates = _CERTIFICATE.findall(self.cert.read_bytes()) if self.cert else []
        return ApiForJobs(self.endpoint(listener, host).url, b"\n".join(certificates).decode())

    def endpoint(self, listener: socket.socket, own_host: str = "") -> ApiAddress:
        """Return the URL and certificate with which clients reach `listener`.

        They are on this machine, unless `own_host` says under which address they know it.
        """
        host, port, *_ = listener.getsockname()
        host = {"0.0.0.0": own_host or "127.0.0.1", "::": own_host or "::1"}.get(host, host)
        place = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        if self.cert is None:
            return ApiAddress(f"http://{place}")
        return ApiAddress(f"https://{place}", str(self.cert.absolute()))
