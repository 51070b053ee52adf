"""What a config file comes to."""

from msgspec import Struct

from shoal.records.nodes import NodeSpec
from shoal.scheduler.settings import Policy


class Config(Struct, frozen=True, kw_only=True):
    policy: Policy = Policy()
    nodes: tuple[NodeSpec, ...] = ()  # none stands for this machine
    groups: dict[str, tuple[str, ...]] = {}  # each user's groups, the primary one first
    admins: frozenset[str] = frozenset()
    ignored: tuple[str, ...] = ()  # YARN keys that have no effect
