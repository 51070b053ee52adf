"""Where nodes come from. An engine names the nodes and keeps an agent running on each."""

from collections.abc import Callable, Sequence
from typing import Protocol

from shoal.protocol.handshake import Contact
from shoal.records.nodes import NodeSpec


class Engine(Protocol):
    async def start(
        self, contact: Contact, secret: str, declare: Callable[[Sequence[NodeSpec]], None]
    ) -> None:
        """Point the agents at the controller. Call `declare` now, and whenever the nodes change."""

    async def stop(self) -> None:
        """Stop looking after the agents."""
