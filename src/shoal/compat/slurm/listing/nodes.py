"""Partitions and nodes as Slurm describes them, and the fields that `sinfo` can show of them."""

from collections.abc import Callable
from typing import NamedTuple

from shoal.compat.slurm.batch.hosts import host_of
from shoal.compat.slurm.batch.job_variables import CLUSTER_NAME
from shoal.compat.slurm.listing.columns import Field, constant
from shoal.compat.slurm.listing.text import MIB, NULL, short_duration
from shoal.compat.slurm.submit.site import Site
from shoal.compat.slurm.syntax import hostlists
from shoal.protocol.api import NodeStatus
from shoal.protocol.site import LeafQueue
from shoal.records.nodes import name_order

# Each state with its short form, in the order in which `sinfo` lists them.
STATES = {
    "down*": "down*",
    "draining": "drng",
    "drained": "drain",
    "mixed": "mix",
    "allocated": "alloc",
    "idle": "idle",
}


class Partition(NamedTuple):
    """A partition, with the queue and the nodes that its jobs get."""

    name: str
    place: int  # among the partitions
    is_default: bool
    queue: LeafQueue
    nodes: list[NodeStatus]


class NodeGroup(NamedTuple):
    """A row of `sinfo`: the nodes of a partition that are alike in what the row shows."""

    partition: Partition
    nodes: list[NodeStatus]


def partitions_of(site: Site) -> list[Partition]:
    return [
        Partition(
            name,
            place,
            name == site.default_queue,
            site.queue_of(where.queue) or LeafQueue(path=""),
            site.nodes_of(where),
        )
        for place, (name, where) in enumerate(site.partitions.items())
    ]


def state_of(node: NodeStatus) -> str:
    if node.state != "up":
        return "down*"
    if node.draining:
        return "draining" if node.held.cpus else "drained"
    if not (used := used_cpus(node)):
        return "idle"
    return "allocated" if used >= cpus(node) else "mixed"


def is_in_service(node: NodeStatus) -> bool:
    return node.state == "up" and not node.draining


def reason_of(node: NodeStatus) -> str:
    if node.drain_reason:
        return node.drain_reason
    if node.state != "up":
        return "Not responding"
    return "drained by an admin" if node.draining else "none"


def cpus(node: NodeStatus) -> int:
    return max(1, int(node.capacity.cpus))


def used_cpus(node: NodeStatus) -> int:
    return min(cpus(node), -int(-(node.held.cpus + node.held_by_others.cpus) // 1))


def free_memory(node: NodeStatus) -> int:
    return max(0, node.capacity.memory - node.held.memory - node.held_by_others.memory) // MIB


def gres(node: NodeStatus, count: int | None = None) -> str:
    return f"gpu:{node.capacity.gpus if count is None else count}" if node.capacity.gpus else NULL


def node_list(nodes: list[NodeStatus]) -> str:
    return hostlists.fold(hostlists.in_order({host_of(node) for node in nodes}))


def _first(value: Callable[[NodeStatus], object], otherwise: str = "n/a") -> Callable[..., object]:
    return lambda group: value(group.nodes[0]) if group.nodes else otherwise


def _least(letter: str, name: str, value: Callable[[NodeStatus], int]) -> Field[NodeGroup]:
    """Return a field with the least of a size, and a plus sign if some nodes have more."""

    def sizes(group: NodeGroup) -> list[int]:
        return sorted({value(node) for node in group.nodes}) or [0]

    return Field(
        letter, name, name.upper(), lambda g: f"{sizes(g)[0]}{'+' * bool(sizes(g)[1:])}", sizes
    )


def _node_counts(group: NodeGroup) -> list[int]:
    """Return how many nodes are allocated, idle and neither, and their total."""
    states = [state_of(node) for node in group.nodes]
    busy = sum(state in ("allocated", "mixed", "draining") for state in states)
    return [busy, states.count("idle"), len(states) - busy - states.count("idle"), len(states)]


def _cpu_counts(group: NodeGroup) -> str:
    total, used = sum(map(cpus, group.nodes)), sum(map(used_cpus, group.nodes))
    idle = sum(cpus(n) - used_cpus(n) for n in group.nodes if is_in_service(n))
    return f"{used}/{idle}/{total - used - idle}/{total}"


def _state_order(group: NodeGroup) -> int:
    return -list(STATES).index(state_of(group.nodes[0])) if group.nodes else 1


def _host_order(group: NodeGroup) -> list[tuple[str, int, str]]:
    return sorted(name_order(host_of(node)) for node in group.nodes)


# The letters of the fields that sum over a group's nodes, and of those that do unless --exact.
SUMS, SIZES = "ACDFN", "cmeXz"
FIELDS: list[Field[NodeGroup]] = [
    Field("a", "available", "AVAIL", lambda g: "drain" if g.partition.queue.stopped else "up"),
    Field("A", "nodeai", "NODES(A/I)", lambda g: "/".join(map(str, _node_counts(g)[:2]))),
    Field("b", "features_act", "ACTIVE_FEATURES", _first(lambda n: n.label or NULL, NULL)),
    _least("c", "cpus", cpus),
    Field("C", "cpusstate", "CPUS(A/I/O/T)", _cpu_counts),
    Field("D", "nodes", "NODES", lambda g: len(g.nodes)),
    _least("e", "freemem", free_memory)._replace(title="FREE_MEM"),
    Field("E", "reason", "REASON", _first(reason_of, "none")),
    Field("f", "features", "AVAIL_FEATURES", _first(lambda n: n.label or NULL, NULL)),
    Field("F", "nodeaiot", "NODES(A/I/O/T)", lambda g: "/".join(map(str, _node_counts(g)))),
    Field("G", "gres", "GRES", _first(gres, NULL)),
    Field(
        "l",
        "time",
        "TIMELIMIT",
        lambda g: short_duration(g.partition.queue.max_time_limit).replace("UNLIMITED", "infinite"),
    ),
    Field(
        "L",
        "defaulttime",
        "DEFAULTTIME",
        lambda g: short_duration(g.partition.queue.default_time_limit).replace("UNLIMITED", "n/a"),
    ),
    _least("m", "memory", lambda node: node.capacity.memory // MIB),
    Field("n", "nodehost", "HOSTNAMES", _first(host_of, ""), _host_order),
    Field("N", "nodelist", "NODELIST", lambda g: node_list(g.nodes), _host_order),
    Field("o", "nodeaddr", "NODE_ADDR", _first(lambda node: node.address, "")),
    Field(
        "P",
        "partition",
        "PARTITION",
        lambda g: g.partition.name + "*" * g.partition.is_default,
        lambda g: g.partition.place,
    ),
    Field("R", "partitionname", "PARTITION", lambda g: g.partition.name),
    Field("t", "statecompact", "STATE", _first(lambda n: STATES[state_of(n)]), _state_order),
    Field("T", "statelong statecomplete", "STATE", _first(state_of), _state_order),
    _least("X", "sockets", cpus),
    Field("z", "socketcorethread", "S:C:T", _first(lambda node: f"{cpus(node)}:1:1", "0:0:0")),
    Field("", "allocmem", "ALLOCMEM", _first(lambda node: node.held.memory // MIB)),
    Field("", "gresused", "GRES_USED", _first(lambda node: gres(node, node.held.gpus), NULL)),
    constant("B", "maxcpuspernode", "MAX_CPUS_PER_NODE", "UNLIMITED"),
    constant("d", "disk", "TMP_DISK", "0"),
    constant("g", "groups", "GROUPS", "all"),
    constant("h", "oversubscribe", "OVERSUBS", "NO"),
    constant("H", "timestamp", "TIMESTAMP", "Unknown"),
    constant("I", "priorityjobfactor", "PRIO_JOB_FACTOR", "1"),
    constant("O", "cpusload", "CPU_LOAD", "N/A"),
    constant("p", "prioritytier", "PRIO_TIER", "1"),
    constant("r", "root", "ROOT", "no"),
    constant("s", "size", "JOB_SIZE", "1-infinite"),
    constant("S", "allocnodes", "ALLOCNODES", "all"),
    constant("u", "user", "USER", "Unknown"),
    constant("V", "cluster", "CLUSTER", CLUSTER_NAME),
    constant("w", "weight", "WEIGHT", "1"),
    constant("Y", "cores", "CORES", "1"),
    constant("Z", "threads", "THREADS", "1"),
]
