"""The controller's list of nodes, and the state of each: connected, lost or draining."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from shoal.controller.storage.committer import Committer
from shoal.controller.storage.store import NodeRecord
from shoal.errors import NotFound, Unavailable
from shoal.lifecycle import Effects
from shoal.protocol import messages
from shoal.protocol.api import Amount, NodeStatus
from shoal.protocol.streams import MessageStream
from shoal.records.limits import NodeLimits
from shoal.records.nodes import NodeSpec, check_drain_reason, check_label
from shoal.resources import Resources
from shoal.util import clock

logger = logging.getLogger(__name__)


@dataclass
class TrackedNode:
    """A node, and the connection to its agent.

    When the node is new, or the controller has restarted, it is neither connected nor lost until
    its agent connects or times out.
    """

    record: NodeRecord
    is_declared: bool = False
    agent: MessageStream | None = None
    pid: int | None = None
    takes_signals: bool = False
    handles_files: bool = False
    takes_execs: bool = False
    takes_tasks: bool = False
    limits: NodeLimits = field(default_factory=NodeLimits)
    changes_user: bool = False
    taken: Resources = field(default_factory=Resources)  # used by programs outside shoal
    measured: messages.Heartbeat = field(default_factory=messages.Heartbeat)  # the latest
    lost: bool = False
    is_idle: bool = False  # up, but `IdleAgents` has stopped its agent
    is_dismissing: bool = False  # that agent may still run, and must not connect again
    was_read: bool = False  # its files were asked for since `IdleAgents` last looked
    missed_heartbeats: int = 0
    settled: asyncio.Event = field(default_factory=asyncio.Event)  # set once connected or lost

    @property
    def spec(self) -> NodeSpec:
        """The node as it was declared, but with an admin's label if one was set."""
        declared, label = self.record.declared, self.record.label
        return declared if label is None else replace(declared, label=label)

    @property
    def is_draining(self) -> bool:
        return self.record.draining or not self.is_declared


class NodeTracker:
    """Tracks the cluster's nodes, and tells the scheduler which of them can take workers.

    The engine (local or Ray) declares which nodes exist. A node that it stops declaring is drained,
    and removed once it is empty.
    """

    def __init__(self, committer: Committer) -> None:
        self.nodes: dict[str, TrackedNode] = {}
        self.specs: dict[str, NodeSpec] = {}
        self._committer = committer
        self._cluster = committer.cluster
        self._awaited: set[str] = set()
        self._undeclared: set[str] = set()
        self._places: dict[str, int] = {}  # of the declared nodes, in the engine's list
        for record in committer.store.nodes():
            self._publish(self._add(record))
        committer.listeners.append(self._remove_drained)

    def declare(self, specs: Sequence[NodeSpec]) -> None:
        """Set the full list of nodes that should exist. Any other node starts to drain."""
        records = {spec.name: self._redeclared(spec) for spec in specs}
        self._committer.store.put_nodes(records.values())
        self._undeclared = self.nodes.keys() - records.keys()
        self._places = {name: place for place, name in enumerate(records)}
        for name, record in records.items():
            (self.nodes.get(name) or self._add(record)).record = record
        for name, node in self.nodes.items():
            node.is_declared = name in records
            self._publish(node)
            if node.is_draining:
                self._cluster.evict(clock.now(), name)
        self._committer.changed()

    def set_taken(self, taken: Mapping[str, Resources]) -> None:
        """Record the resources that programs outside shoal are using on each node."""
        for name in self.nodes.keys() & taken.keys():
            if (node := self.nodes[name]).taken != taken[name]:
                node.taken = taken[name]
                self._publish(node)
                self._committer.changed()

    def label(self, name: str, label: str) -> None:
        node = self._get(name)
        self._update_record(node, replace(node.record, label=check_label(label)))

    def drain(self, name: str, *, force: bool, reason: str = "") -> None:
        """Stop placing workers on a node, and evict elastic jobs' workers, or all with `force`.

        Without a reason, a node that is already draining keeps the one that it has.
        """
        node = self._get(name)
        reason = check_drain_reason(reason) or node.record.drain_reason
        self._update_record(node, replace(node.record, draining=True, drain_reason=reason))
        self._cluster.evict(clock.now(), name, force=force)

    def resume(self, name: str) -> None:
        node = self._get(name)
        self._update_record(node, replace(node.record, draining=False, drain_reason=""))

    def connected(
        self, node: TrackedNode, agent: MessageStream, inventory: messages.Inventory
    ) -> None:
        """Record that a node's agent has connected, and which workers it is running."""
        node.agent, node.pid, node.lost, node.missed_heartbeats = agent, inventory.pid, False, 0
        node.takes_signals = inventory.takes_signals
        node.handles_files = inventory.handles_files
        node.takes_execs = inventory.takes_execs
        node.takes_tasks = inventory.takes_tasks
        node.limits = inventory.limits
        node.changes_user = inventory.changes_user
        self._settle(node)
        self._cluster.node_connected(clock.now(), node.spec.name, inventory.running)

    def mark_lost(self, node: TrackedNode, why: str) -> None:
        logger.warning("node %s is lost: %s", node.spec.name, why)
        node.agent, node.lost = None, True
        self._settle(node)
        self._cluster.node_lost(clock.now(), node.spec.name, why)

    def dismiss(self, node: TrackedNode) -> None:
        """Disconnect the agent of an empty node, which stays up and may be given workers."""
        agent, node.agent = node.agent, None
        node.is_idle = node.is_dismissing = True
        node.settled.clear()
        if agent is not None:
            agent.close()

    async def settled(self) -> None:
        """Wait until every node has either connected or been marked as lost."""
        for node in list(self.nodes.values()):
            await node.settled.wait()

    def statuses(self) -> list[NodeStatus]:
        """Return the nodes in the order in which they are declared, and then any others."""
        last = len(self._places)
        in_order = sorted(self.nodes.items(), key=lambda item: self._places.get(item[0], last))
        return [
            NodeStatus(
                name=name,
                state="up" if node.agent or node.is_idle else "lost",
                draining=node.is_draining,
                drain_reason=node.record.drain_reason,
                label=node.spec.label,
                pid=node.pid if node.agent else None,
                address=node.spec.address,
                capacity=Amount.of(node.spec.resources),
                held=Amount.of(self._cluster.scheduler.held_on(name)),
                held_by_others=Amount.of(node.taken),
                limits=node.limits,
            )
            for name, node in in_order
        ]

    def _get(self, name: str) -> TrackedNode:
        if name not in self.nodes:
            raise NotFound(f"there is no node {name!r}. `shoal nodes` lists those that exist.")
        return self.nodes[name]

    def _add(self, record: NodeRecord) -> TrackedNode:
        node = self.nodes[record.declared.name] = TrackedNode(record)
        self._awaited.add(record.declared.name)
        return node

    def _redeclared(self, spec: NodeSpec) -> NodeRecord:
        """Return the record to store for a declared node, keeping what admins have set.

        An admin's label stays until the declared label changes, so the more recent change wins.
        """
        if spec.name not in self.nodes:
            return NodeRecord(spec)
        record = self.nodes[spec.name].record
        label = record.label if record.declared.label == spec.label else None
        return replace(record, declared=spec, label=label)

    def _update_record(self, node: TrackedNode, record: NodeRecord) -> None:
        self._committer.store.put_nodes([record])
        node.record = record
        self._publish(node)
        self._committer.changed()

    def _settle(self, node: TrackedNode) -> None:
        """Stop waiting for a node's agent, because it has connected or is lost."""
        node.is_idle = False
        node.settled.set()
        self._awaited.discard(node.spec.name)
        self._publish(node)
        self._committer.changed()

    def _publish(self, node: TrackedNode) -> None:
        """Pass a node's current size, label and availability on to the scheduler."""
        self.specs[node.spec.name] = node.spec
        usable = (node.agent is not None or node.is_idle) and not node.is_draining
        self._cluster.set_node(node.spec, usable, node.taken)
        # Delay preemption: a pending job may fit on a node that is about to connect.
        self._cluster.may_preempt = not self._awaited

    def _remove_drained(self, _: Effects) -> None:
        """Remove the nodes that are no longer declared and have no workers left."""
        held_on = self._cluster.scheduler.held_on
        for name in [name for name in self._undeclared if held_on(name) == Resources()]:
            with suppress(Unavailable):  # the next commit tries again
                self._committer.store.remove_node(name)
                self._remove(self.nodes.pop(name))

    def _remove(self, node: TrackedNode) -> None:
        name, agent = node.spec.name, node.agent
        node.agent, node.lost = None, True
        self._settle(node)
        self._cluster.remove_node(name)
        self._undeclared.remove(name)
        del self.specs[name]
        if agent is not None:
            agent.send(messages.Refused(f"node {name} has been taken out of the cluster"))
            agent.close()
