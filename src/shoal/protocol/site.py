"""The reply of `GET /site`: what a client needs to know of a cluster to shape a job for it."""

from msgspec import Struct

from shoal.protocol.api import NodeStatus
from shoal.records.destinations import Destination


class LeafQueue(Struct, frozen=True, kw_only=True):
    """A queue that takes jobs, with its defaults and limits. Times are in seconds."""

    path: str
    default_label: str = ""
    default_time_limit: float | None = None
    max_time_limit: float | None = None
    max_grace: float = 0.0
    stopped: bool = False


class SiteInfo(Struct, frozen=True, kw_only=True):
    """A cluster's leaf queues, nodes and named destinations."""

    queues: list[LeafQueue] = []
    default_queue: str | None = None  # the caller's, if they have one
    nodes: list[NodeStatus] = []
    destinations: dict[str, Destination] = {}
