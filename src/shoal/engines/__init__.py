"""Where nodes come from. An engine names the nodes and keeps an agent running on each."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

from shoal.protocol.handshake import Contact
from shoal.records.nodes import NodeSpec
from shoal.resources import Resources

Declare = Callable[[Sequence[NodeSpec]], None]
Demand = Mapping[tuple[Resources, str], int]  # how many workers, by their size and label


class ExternalAllocator(Protocol):
    """Whoever lets the same nodes to other programs too. A `key` names one worker's room."""

    async def allocate(self, key: str, node: str, resources: Resources) -> tuple[str, ...] | None:
        """The GPUs that come with the room, or None if it is not to be had. It may be repeated."""

    def release(self, key: str) -> None: ...

    async def keep_only(self, keys: Collection[str]) -> None:
        """Take over these of an earlier controller's bookings, and release the rest."""

    async def taken(self) -> Mapping[str, Resources]:
        """What the other programs use on each node."""

    async def want(self, demand: Demand) -> None:
        """Ask for enough nodes for all these workers. An empty demand withdraws the last."""


class Engine(Protocol):
    @property
    def host(self) -> str:
        """The address of this machine that its agents can reach."""

    @property
    def allocator(self) -> ExternalAllocator | None: ...

    async def start(self, contact: Contact, secret: str, declare: Declare) -> None:
        """Point the agents at the controller. Call `declare` now, and whenever the nodes change."""

    def set_nodes(self, nodes: Sequence[NodeSpec]) -> None:
        """The config now names these."""

    async def stop(self) -> None:
        """Stop looking after the agents."""
