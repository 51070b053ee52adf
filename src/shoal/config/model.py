"""The `Config` record, which is the result of loading a config file."""

from msgspec import Struct

from shoal.records.destinations import Destination
from shoal.records.nodes import NodeSpec
from shoal.scheduler.policy import Policy


class Notify(Struct, frozen=True, kw_only=True):
    """The command that is run in `directory` for each job that ends, and its time limit."""

    command: tuple[str, ...]
    directory: str
    timeout: float = 30.0


class Config(Struct, frozen=True, kw_only=True):
    """A cluster's validated settings: scheduling policy, nodes, groups and job retention."""

    policy: Policy = Policy()
    nodes: tuple[NodeSpec, ...] = ()  # if empty, this machine is the only node
    groups: dict[str, tuple[str, ...]] = {}  # each user's groups, the primary one first
    admins: frozenset[str] = frozenset()
    keep_jobs: float = 90 * 86400.0  # seconds from a job's end to its deletion
    notify: Notify | None = None
    destinations: dict[str, Destination] = {}
    unstated: frozenset[str] = frozenset()  # "cpus" or "memory", if some node omits that key
    ignored: tuple[str, ...] = ()  # YARN keys that have no effect
