"""The nodes' statuses, in the form that clients receive."""

from msgspec.structs import replace

from shoal.controller.sessions.node_tracker import NodeTracker
from shoal.controller.storage.committer import Committer
from shoal.protocol.api import Amount, NodeStatus


def node_statuses(node_tracker: NodeTracker, committer: Committer) -> list[NodeStatus]:
    """Return every node's status, with the resources held by the jobs that clients are shown."""
    held_on = committer.shown.scheduler.held_on
    return [replace(node, held=Amount.of(held_on(node.name))) for node in node_tracker.statuses()]
