"""Engines, which provide the cluster's nodes and keep a node agent running on each."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

from shoal.protocol.handshake import Contact
from shoal.records.nodes import NodeSpec
from shoal.resources import Resources

Declare = Callable[[Sequence[NodeSpec]], None]
Demand = Mapping[tuple[Resources, str], int]  # how many workers, by their size and label


class ExternalAllocator(Protocol):
    """An outside resource manager, such as Ray, that must also grant each worker's resources.

    It shares the same nodes with other programs. A `key` identifies one worker's allocation.
    """

    async def allocate(self, key: str, node: str, resources: Resources) -> tuple[str, ...] | None:
        """Request resources on a node, and return the GPUs granted, or None if it is refused.

        Repeating the call with the same `key` allocates nothing more.
        """

    def release(self, key: str) -> None: ...

    async def keep_only(self, keys: Collection[str]) -> None:
        """Take over these of an earlier controller's allocations, and release the rest."""

    async def used_by_others(self) -> Mapping[str, Resources]:
        """Return the resources that programs outside shoal use, by node name."""

    async def request_nodes(self, demand: Demand) -> None:
        """Ask the autoscaler for nodes for all these workers.

        An empty demand withdraws the last request.
        """


class Engine(Protocol):
    """The controller's interface to a source of nodes, such as this machine or a Ray cluster."""

    @property
    def host(self) -> str:
        """The address of the controller's machine that the node agents can reach."""

    @property
    def allocator(self) -> ExternalAllocator | None: ...

    async def start(self, contact: Contact, secret: str, declare: Declare) -> None:
        """Start the node agents, and point them at the controller's address `contact`.

        The engine calls `declare` with its nodes at once, and again whenever they change.
        """

    def set_nodes(self, nodes: Sequence[NodeSpec]) -> None:
        """Apply the list of nodes from a reloaded config."""

    async def stop(self) -> None:
        """Stop monitoring and restarting the node agents."""
