"""HTTP requests to a controller's API: finding the controller, and retrying while it restarts."""

import logging
import os
import ssl
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from msgspec import Struct

from shoal.backoff import ExponentialBackoff
from shoal.client.transport import UNIX, CannotConnect, NoAnswer, Response, Transport, normal_url
from shoal.errors import InvalidArgument, ShoalError, Unavailable
from shoal.protocol import environment
from shoal.protocol.api import LONGEST_WAIT, PREFIX, STATUS_CODES, WARNING_HEADER, Refusal
from shoal.protocol.codec import decode, encode
from shoal.protocol.execs import Link
from shoal.protocol.home import ApiAddress, Home

logger = logging.getLogger(__name__)

# For how many seconds a call that waits on a job is retried while the controller is unreachable.
RETRY_SECONDS = 30.0

_TIMEOUT = LONGEST_WAIT + 20
_AWAY = (502, 503, 504)  # what a proxy answers for a controller that it cannot reach
_ERRORS = {status: kind for kind, status in STATUS_CODES.items()}


class _Unreachable(Unavailable):
    """The controller could not be reached or did not answer, so a retry may succeed."""


class ApiConnection:
    """An authenticated HTTP connection to a controller's API.

    With no address given or in SHOAL_ADDRESS, it uses the controller that runs in SHOAL_HOME.
    """

    def __init__(
        self, address: str | None = None, token: str | None = None, ca_file: str | None = None
    ) -> None:
        # A batch job is given the certificate of the controller in its SHOAL_ADDRESS.
        certificate = None if address or ca_file else os.environ.get(environment.CERTIFICATE)
        address = address or os.environ.get(environment.ADDRESS)
        self._endpoint = ApiAddress(_as_url(address), certificate) if address else None
        self._token = token or os.environ.get(environment.TOKEN)
        self._ca_file = ca_file or os.environ.get(environment.CA_FILE)
        if self._endpoint is None:
            self._home = Home.default()
        self._transports: dict[tuple[ApiAddress, str], Transport] = {}
        self._current: Transport | None = None
        self._has_answered = False
        self._warning = ""

    def close(self) -> None:
        while self._transports:
            self._transports.popitem()[1].close()
        self._current = None

    def call(
        self,
        method: str,
        path: str,
        reply_type: Any,
        *,
        query: Mapping[str, Any] | None = None,
        body: object = None,
        retry: bool = False,
    ) -> Any:
        """Send a request, and return the reply decoded as `reply_type`.

        With `retry`, the request is repeated for up to `RETRY_SECONDS` while the controller is
        unreachable, provided that it has answered this connection before.
        """
        backoff = ExponentialBackoff(initial=0.05, maximum=0.5)
        deadline = None
        while True:
            try:
                return self._call_once(method, path, reply_type, query or {}, body)
            except _Unreachable as error:
                self._current = None
                if not (retry and self._has_answered):
                    raise Unavailable(str(error)) from None
                if deadline is None:
                    deadline = time.monotonic() + RETRY_SECONDS
                    logger.warning(
                        "the controller is unreachable. Waiting up to %gs for it.", RETRY_SECONDS
                    )
                if time.monotonic() > deadline:
                    raise Unavailable(f"{error} Its jobs are not lost.") from None
                backoff.sleep()

    def websocket(self, path: str) -> Link:
        return (self._current or self._transport()).websocket(PREFIX + path)

    def _call_once(
        self, method: str, path: str, reply_type: Any, query: Mapping[str, Any], body: object
    ) -> Any:
        transport = self._current = self._current or self._transport()
        content: Any = encode(body) if isinstance(body, Struct) else body  # or a file, or None
        try:
            response = transport.request(method, PREFIX + path, query, content)
        except ValueError as error:
            raise InvalidArgument(f"that cannot be sent to the controller: {error}") from None
        except CannotConnect as error:
            if transport.url.startswith(UNIX):
                raise _socket_error(transport.url, error) from None
            if "[SSL" in str(error):
                raise Unavailable(
                    f"cannot speak TLS with {transport.url}: {error}. Check that it uses TLS, "
                    f"and set {environment.CA_FILE} to its certificate or that of its authority."
                ) from None
            raise _Unreachable(
                f"cannot reach the controller at {transport.url}: {error}. Check that "
                f"`shoal up` is running, and {environment.ADDRESS} if you have set it.{_hint()}"
            ) from None
        except NoAnswer as error:
            raise _Unreachable(
                f"the controller at {transport.url} did not answer: {error}. "
                "It may have stopped, or may expect https. It may still have done what was asked."
            ) from None
        return self._read(response, reply_type, transport.netloc)

    def _read(self, response: Response, reply_type: Any, server: str) -> Any:
        is_success = 200 <= response.status < 300
        try:
            kind, data = reply_type if is_success else Refusal, response.body
            record: Any = kind.unpack(data) if hasattr(kind, "unpack") else decode(data, kind)
        except ValueError:
            if response.status in _AWAY:
                raise _Unreachable(
                    f"the proxy at {server} answered {response.status}: "
                    "it got no answer from the controller. Check that `shoal up` is running. It "
                    "may still have done what was asked."
                ) from None
            raise Unavailable(
                f"{server} answered {response.status}, and not as a "
                f"shoal controller does. Check {environment.ADDRESS}, and the controller's log."
            ) from None
        if response.status in _AWAY:
            raise _Unreachable(record.error)
        self._has_answered = True
        if not is_success:
            raise _ERRORS.get(response.status, ShoalError)(record.error)
        warning = response.headers.get(WARNING_HEADER, "")
        if warning and warning != self._warning:
            logger.warning("%s", warning)
        self._warning = warning
        return record

    def _transport(self) -> Transport:
        """Return the transport for the controller's current address and token."""
        endpoint, token = self._endpoint, self._token
        if endpoint is None:
            endpoint = self._home.endpoint() if self._home.is_locked() else None
            if endpoint is not None and not (token or self._home.token.exists()):
                raise _Unreachable(
                    f"a controller runs in {self._home.root}, but its token file is missing. "
                    "Restart it, which makes a new one."
                )
            if endpoint is None:
                raise _Unreachable(
                    f"no controller is running in {self._home.root}. Start one with `shoal up`, "
                    f"or set {environment.ADDRESS} and {environment.TOKEN} to use your team's."
                )
            token = token or self._home.token.read_text(errors="replace")
        token = (token or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise InvalidArgument(f"{environment.TOKEN} is not a token. Copy it again.")
        if (endpoint, token) not in self._transports:
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            tls = self._tls_context(endpoint) if endpoint.url.startswith("https:") else None
            self._transports[endpoint, token] = Transport(endpoint.url, headers, tls, _TIMEOUT)
        return self._transports[endpoint, token]

    def _tls_context(self, endpoint: ApiAddress) -> ssl.SSLContext:
        trusted = endpoint.certificate or self._ca_file
        try:
            context = ssl.create_default_context(cafile=trusted)
        except OSError as error:
            raise InvalidArgument(f"cannot read certificates from {trusted}: {error}.") from None
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        # The controller's own certificate identifies it, under whatever name it was issued.
        context.check_hostname = endpoint.certificate is None
        return context


def _socket_error(address: str, error: CannotConnect) -> Unavailable:
    cause = f"cannot reach the controller at {address}: {error}."
    if isinstance(error.__cause__, PermissionError):
        return Unavailable(f"{cause} Ask an admin to let your account enter its directory.")
    return _Unreachable(
        f"{cause} Check that `shoal up --socket` is running with that path, on this machine."
    )


def _hint() -> str:
    """Return what else to check if this process is a batch job's."""
    if environment.INFO not in os.environ:
        return ""
    return " For jobs on other machines, `shoal up` needs a --host that they reach."


def _as_url(address: str) -> str:
    text = address.strip().rstrip("/")
    if not text.startswith(UNIX):
        with suppress(ValueError):
            return normal_url(text if "://" in text else f"http://{text}")
    elif (path := text.removeprefix(UNIX).removeprefix("//")) and path.isprintable():
        return UNIX + os.path.join(os.getcwd() if path[0] != "/" else "", os.path.expanduser(path))
    raise InvalidArgument(
        f"{address!r} is not a controller's address. Set {environment.ADDRESS} to the one that "
        "`shoal up` printed, such as https://head:7420."
    )
