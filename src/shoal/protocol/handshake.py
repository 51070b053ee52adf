"""How both ends of a connection prove a secret without sending it, and where to connect.

Agents hold the cluster's secret. A worker holds only its job's, which is derived from it.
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
    """The controller proved who it is, and will have nothing to do with the caller."""


# Field names are spelt out so that renaming an attribute cannot change the file's format.
class Contact(Struct, frozen=True):
    """Where the controller listens. It is kept in a file, since a restart may move it."""

    host: str = field(name="host")
    port: int = field(name="port")

    @staticmethod
    def read(path: Path) -> "Contact":
        return decode(path.read_bytes(), Contact)

    def write(self, path: Path) -> None:
        write_private(path, encode(self))


def write_private(path: Path, data: bytes) -> None:
    """Replace a file in one step with one that only its owner can read."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(data)
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None


def job_secret(cluster_secret: str, job: str) -> str:
    return _sign(cluster_secret, "job", job)


def challenge() -> Challenge:
    return Challenge(VERSION, secrets.token_hex(16))


def hello(message: Message, secret: str, node: str, worker: WorkerId | None) -> Hello:
    asked = expect(message, Challenge)
    if asked.version != VERSION:
        raise Rejected(
            f"the controller speaks protocol {asked.version} and this process {VERSION}. "
            "Install the same release of shoal for both."
        )
    proof = _sign(secret, "hello", asked.nonce, node, worker)
    return Hello(node, worker, secrets.token_hex(16), proof)


def welcome(asked: Challenge, said: Hello, cluster_secret: str) -> Welcome:
    secret = cluster_secret if said.worker is None else job_secret(cluster_secret, said.worker.job)
    _require(said.proof, _sign(secret, "hello", asked.nonce, said.node, said.worker))
    return Welcome(_sign(secret, "welcome", said.nonce))


def check_welcome(message: Message, said: Hello, secret: str) -> None:
    _require(expect(message, Welcome).proof, _sign(secret, "welcome", said.nonce))


def unless_refused(message: Message) -> Message:
    if isinstance(message, Refused):
        raise Rejected(message.reason)
    return message


def _sign(secret: str, *facts: object) -> str:
    return hmac.new(secret.encode(), encode(facts), "sha256").hexdigest()


def _require(proof: str, expected: str) -> None:
    if not (proof.isascii() and hmac.compare_digest(proof, expected)):
        raise ConnectionError("the peer does not know the secret")
