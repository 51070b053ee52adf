"""The calls that a machine makes to the controller as it joins and leaves."""

import ssl
from typing import TypeVar
from urllib.parse import urlsplit

from shoal.client.transport import CONNECT_TIMEOUT, CannotConnect, NoAnswer, Transport, normal_url
from shoal.errors import Forbidden, InvalidArgument, Unavailable
from shoal.protocol import environment
from shoal.protocol.api import PREFIX, Refusal
from shoal.protocol.codec import decode, encode
from shoal.protocol.joining import Admission, JoinRequest, JoinToken, Machine, Presence, fingerprint

T = TypeVar("T")


class JoinClient:
    """A controller's API, for the holder of an invitation.

    A call raises Unavailable if trying again may help, and Forbidden if it cannot.
    """

    def __init__(self, address: str, token: JoinToken, ca_file: str | None = None) -> None:
        text, scheme = address.strip(), "https" if token.fingerprint else "http"
        try:
            self.url = normal_url(text if "://" in text else f"{scheme}://{text}")
        except ValueError:
            raise InvalidArgument(
                f"{address[:200]!r} is not a controller's address. Copy the whole line that "
                "`shoal nodes invite` prints."
            ) from None
        if token.fingerprint and not self.url.startswith("https:"):
            raise InvalidArgument("this invitation's controller uses TLS. Give its https address.")
        self._token, self._ca_file = token, ca_file

    def join(self, request: JoinRequest) -> Admission:
        return self._post("/join", {}, encode(request), Admission)

    def presence(self, machine: Machine, *, leave: bool = False) -> Presence:
        return self._post("/join/presence", {"leave": leave}, encode(machine), Presence)

    def _post(self, path: str, query: dict[str, object], body: bytes, kind: type[T]) -> T:
        headers = {"Authorization": f"Bearer {self._token.secret}"}
        try:
            transport = Transport(self.url, headers, self._tls(), CONNECT_TIMEOUT)
            try:
                response = transport.request("POST", PREFIX + path, query, body)
            finally:
                transport.close()
        except (OSError, CannotConnect, NoAnswer) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise Forbidden(
                    f"cannot trust {self.url}: {error}. If its certificate has changed, ask for a "
                    f"new line, or set {environment.CA_FILE} to that of its authority."
                ) from None
            raise Unavailable(
                f"cannot reach the controller at {self.url}: {error}. Check that `shoal up` is "
                "running, with a --host that this machine reaches."
            ) from None
        try:
            if response.status == 200:
                return decode(response.body, kind)
            message = decode(response.body, Refusal).error
        except ValueError:
            message = f"{self.url} answered {response.status}, and not as a shoal controller does."
        if response.status == 404:
            message = f"{self.url} takes no machines. Check the address and its release of shoal."
        raise (Unavailable if response.status >= 500 else Forbidden)(message)

    def _tls(self) -> ssl.SSLContext | None:
        """Trust the certificate that the invitation names. Any other needs an authority's word."""
        url = urlsplit(self.url)
        if url.scheme != "https":
            return None
        if self._token.fingerprint:
            place = (url.hostname or "", url.port or 443)
            offered = ssl.get_server_certificate(place, timeout=CONNECT_TIMEOUT)
            if fingerprint(ssl.PEM_cert_to_DER_cert(offered)) == self._token.fingerprint:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                context.check_hostname = False
                context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
                context.load_verify_locations(cadata=offered)
                return context
        try:
            return ssl.create_default_context(cafile=self._ca_file)
        except OSError as error:
            raise InvalidArgument(
                f"cannot read certificates from {self._ca_file}: {error}."
            ) from None
