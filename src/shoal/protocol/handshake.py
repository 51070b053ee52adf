"""The controller's address, and the handshake that authenticates a connection to it.

Both ends prove a secret by HMAC, without sending it. Agents hold the cluster's secret. A worker
holds only its job's, which is derived from it.
"""

import hmac
import os
import secrets
from pathlib import Path

from msgspec import Struct, field

from shoal.errors import ShoalError
from shoal.protocol.codec import decode, encode
from shoal.protocol.framing import expect
from shoal.protocol.messages import VERSION, Challenge, Hello, Message, Refused, Welcome
from shoal.records.jobs import WorkerId

TIMEOUT = 10.0


class Rejected(ShoalError):
    """The controller refused this agent or worker for good, so retrying will not help."""


# Field names are spelt out so that renaming an attribute cannot change the file's format.
class Contact(Struct, frozen=True):
    """The address at which the controller listens for agents and workers.

    It is kept in a file, since a restart may change it.
    """

    host: str = field(name="host")
    port: int = field(name="port")

    @staticmethod
    def read(path: Path) -> "Contact":
        return decode(path.read_bytes(), Contact)

    def write(self, path: Path) -> None:
        write_private(path, encode(self))


def write_private(path: Path, data: bytes) -> None:
    """Atomically replace a file with one that only its owner can read."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(temporary, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(data)
        temporary.replace(path)
    except OSError as error:
        temporary.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None


def job_secret(cluster_secret: str, job: str) -> str:
    return _sign(cluster_secret, "job", job)


def challenge() -> Challenge:
    return Challenge(VERSION, secrets.token_hex(16))


def hello(message: Message, secret: str, node: str, worker: WorkerId | None) -> Hello:
    """Return the caller's answer to the controller's challenge.

    Raises Rejected on a version mismatch.
    """
    offered = expect(message, Challenge)
    if offered.version != VERSION:
        raise Rejected(
            f"the controller speaks protocol {offered.version} and this process {VERSION}. "
            "Install the same release of shoal for both."
        )
    proof = _sign(secret, "hello", offered.nonce, node, worker)
    return Hello(node, worker, secrets.token_hex(16), proof)


def welcome(offered: Challenge, greeting: Hello, cluster_secret: str) -> Welcome:
    """Verify a caller's proof of the secret, and return the controller's own proof."""
    secret = (
        cluster_secret
        if greeting.worker is None
        else job_secret(cluster_secret, greeting.worker.job)
    )
    _require(greeting.proof, _sign(secret, "hello", offered.nonce, greeting.node, greeting.worker))
    return Welcome(_sign(secret, "welcome", greeting.nonce))


def check_welcome(message: Message, greeting: Hello, secret: str) -> None:
    _require(expect(message, Welcome).proof, _sign(secret, "welcome", greeting.nonce))


def unless_refused(message: Message) -> Message:
    """Return `message`, or raise Rejected if it is the controller's refusal."""
    if isinstance(message, Refused):
        raise Rejected(message.reason)
    return message


def _sign(secret: str, *parts: object) -> str:
    return hmac.new(secret.encode(), encode(parts), "sha256").hexdigest()


def _require(proof: str, expected: str) -> None:
    if not (proof.isascii() and hmac.compare_digest(proof, expected)):
        raise ConnectionError("the peer does not know the secret")
