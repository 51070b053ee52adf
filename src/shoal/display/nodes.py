"""Formatting of nodes as text, shared by the command line and the dashboard."""

from shoal.protocol.api import NodeStatus


def node_states(node: NodeStatus) -> list[str]:
    """Return the words for a node's state. A drained node is not called up: it takes no work."""
    if node.drained:
        return ["drained"] if node.state == "up" else [node.state, "drained"]
    return [node.state, "draining"] if node.draining else [node.state]
