"""The base of all messages, and those that open a connection."""

from msgspec import Struct

from shoal.records.jobs import WorkerId

VERSION = 2


class Message(Struct, frozen=True, tag_field="type"):
    """The base of all messages.

    Each spells out its tag, so that renaming a class cannot change the protocol.
    """


class Challenge(Message, frozen=True, tag="Challenge"):
    """The controller's first message on a connection: its protocol version, and a nonce to sign."""

    version: int
    nonce: str


class Hello(Message, frozen=True, tag="Hello"):
    """A caller's identity and proof of the secret. `worker` is None if the caller is an agent."""

    node: str
    worker: WorkerId | None
    nonce: str
    proof: str


class Welcome(Message, frozen=True, tag="Welcome"):
    """The end of the handshake: the controller's own proof of the secret."""

    proof: str


class Refused(Message, frozen=True, tag="Refused"):
    """The controller's notice that it will not serve this agent or worker, and why."""

    reason: str
