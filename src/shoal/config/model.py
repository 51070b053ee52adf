"""What a config file comes to."""

from msgspec import Struct

from shoal.records.nodes import NodeSpec
from shoal.scheduler.policy import Policy


class Config(Struct, frozen=True, kw_only=True):
    policy: Policy = Policy()
    nodes: tuple[NodeSpec, ...] = ()  # none stands for this machine
    groups: dict[str, tuple[str, ...]] = {}  # each user's groups, the primary one first
    admins: frozenset[str] = frozenset()
    keep_jobs: float = 90 * 86400.0  # seconds from a job's end to its deletion
    unstated: frozenset[str] = frozenset()  # cpus or memory, if some node has this machine's
    ignored: tuple[str, ...] = ()  # YARN keys that have no effect
