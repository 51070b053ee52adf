"""What `shoal join` and the controller say to each other, and the text of an invitation."""

import base64
import hashlib
import platform
import re
from typing import NamedTuple, Self

from msgspec import Struct

from shoal.errors import InvalidArgument, Unavailable

SECRET_PREFIX = "shoal_join_"
_TOKEN = re.compile(rf"({SECRET_PREFIX}[\w-]{{43}})(?:\.([\w-]{{43}}))?", re.ASCII)


class JoinToken(NamedTuple):
    """An invitation's secret, and the fingerprint of the controller's certificate if it has one."""

    secret: str
    fingerprint: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (found := _TOKEN.fullmatch(text.strip())):
            raise InvalidArgument(
                "the token is not an invitation. Copy the whole line that `shoal nodes invite` "
                "prints; a user's token cannot join a machine."
            )
        return cls(found[1], found[2] or "")

    def __str__(self) -> str:
        return ".".join(filter(None, self))


class Versions(Struct, frozen=True):
    """The versions that all of a cluster's machines must share."""

    shoal: str
    python: str
    ray: str

    @classmethod
    def installed(cls) -> Self:
        from importlib import metadata  # slow to load

        try:
            ray = metadata.version("ray")
        except metadata.PackageNotFoundError:
            raise Unavailable(
                'this needs the ray extra. In shoal\'s directory: pip install ".[ray]"'
            ) from None
        return cls(metadata.version("shoal"), platform.python_version(), ray)


class Invitation(Struct, frozen=True):
    """An invitation as admins see it. `nodes` are those that have joined with it."""

    id: str
    state: str  # open, expired or revoked
    created_by: str
    expires: float
    nodes: list[str]


class NewInvitation(Struct, frozen=True):
    """An invitation that was just made, with what `shoal join` needs. It is shown only once."""

    id: str
    address: str
    token: str
    expires: float
    is_local: bool  # whether only the controller's own machine can reach `address`


class Machine(Struct, frozen=True):
    """A machine that joins. It keeps its random `key`, by which it is known when it comes back."""

    host: str
    key: str

    @property
    def node(self) -> str:
        host = re.sub(r"[^A-Za-z0-9-]", "-", self.host.partition(".")[0])
        return f"{host[:48]}-{digest(self.key)[:8]}"


class JoinRequest(Struct, frozen=True):
    machine: Machine
    versions: Versions
    addresses: list[str]  # the machine's IP addresses, for its certificate


class RayCredentials(Struct, frozen=True):
    """What admits a machine to Ray: its token and, where Ray uses TLS, three PEM texts."""

    token: str
    authority: str = ""
    certificate: str = ""
    key: str = ""


class Admission(Struct, frozen=True):
    """The controller's answer to a machine that may join: where Ray's head is, and how to enter."""

    host: str
    port: int
    credentials: RayCredentials


class Presence(Struct, frozen=True):
    """Whether a joined machine's node is up, and whether any workers are still on it."""

    is_up: bool
    has_workers: bool


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def invitation_id(text: str) -> str:
    """Return an invitation's id, given that or its token, which must stay out of URLs."""
    if found := _TOKEN.fullmatch(text := text.strip()):
        return digest(found[1])[:8]
    if not re.fullmatch(r"[0-9a-f]{8}", text):
        raise InvalidArgument("that is not an invitation's id. See `shoal nodes invitations`.")
    return text


def fingerprint(certificate: bytes) -> str:
    """Return the SHA-256 of a DER certificate, as it stands in a token."""
    return base64.urlsafe_b64encode(hashlib.sha256(certificate).digest()).decode().rstrip("=")
