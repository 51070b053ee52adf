"""Reading the [nodes] tables of a TOML config."""

from typing import Any

from shoal.config import values
from shoal.config.draft import check_count
from shoal.config.error_messages import error_context, shown
from shoal.config.toml.table import entries, read_table
from shoal.errors import ConfigError
from shoal.protocol.inheritance import is_set_by_shoal
from shoal.records.nodes import NodeSpec
from shoal.resources import Resources
from shoal.util.machine_size import usable_cpus, usable_memory

MAX_NODES = 10_000


def _variables(table: object) -> tuple[tuple[str, str], ...]:
    """Read a node's `env` table into pairs of name and value."""
    if not isinstance(table, dict):
        raise ConfigError('write it as a table, like { NCCL_SOCKET_IFNAME = "eth0" }.')
    for name, value in table.items():
        if not name or "=" in name or "\0" in name:
            raise ConfigError(f"{shown(name)} cannot be the name of a variable.")
        if type(value) not in (str, int) or "\0" in str(value):
            raise ConfigError(f"give {shown(name)} a text in quotes, without a NUL character.")
        if is_set_by_shoal(name, in_gang=True):
            raise ConfigError(f"shoal sets {name} for each worker. Remove it.")
    return tuple((name, str(value)) for name, value in table.items())


_KEYS: dict[str, values.Reader[Any]] = {
    "cpus": values.number(0.001, 100_000),
    "memory": values.size,
    "gpus": values.whole(0, 1024),
    "label": values.label,
    "address": values.host,
    "env": _variables,
    "count": values.whole(1, MAX_NODES),
}


def read_nodes(table: object, labels: set[str]) -> tuple[tuple[NodeSpec, ...], frozenset[str]]:
    """Return the configured nodes, and which of "cpus" and "memory" some node omits.

    An omitted value is taken from this machine. `labels` are the node labels that the rest of the
    config names, and serve to catch a label in the wrong letter case.
    """
    unstated: set[str] = set()
    nodes: dict[str, NodeSpec] = {}
    machine = {"cpus": usable_cpus(), "memory": usable_memory()}
    spellings = {label.lower(): label for label in labels}
    for place, key, body in entries("nodes", table):
        if not isinstance(body, dict):
            raise ConfigError(f"{place}: put a node's keys under [nodes.NAME].")
        stated = read_table(place, body, _KEYS)
        unstated |= machine.keys() - stated.keys()
        given: dict[str, Any] = machine | stated
        resources = Resources.of(given.pop("cpus"), given.pop("memory"), given.pop("gpus", 0))
        if not resources.memory:
            raise ConfigError(f"{place}.memory: give more than 0, or omit it for this machine's.")
        label = given.get("label", "")
        if label not in labels and (meant := spellings.get(label.lower())):
            raise ConfigError(f"{place}.label: letter case matters. Did you mean {meant}?")
        given["variables"] = given.pop("env", ())
        count = given.pop("count", None)
        with error_context(place):
            name = values.node_name(key)
            check_count(len(nodes) + (count or 1), MAX_NODES, "nodes")
            for each in [f"{name}-{index}" for index in range(count)] if count else [name]:
                if each in nodes:
                    raise ConfigError(f"two nodes are named {each}. Rename one.")
                nodes[each] = NodeSpec(name=each, resources=resources, **given)
    return tuple(nodes.values()), frozenset(unstated)
