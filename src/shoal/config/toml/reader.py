"""Reading a parsed TOML document, shoal's own config format, into a `Config`."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from shoal.config import values
from shoal.config.error_messages import error_context, shown
from shoal.config.mappings import MappingBuilder
from shoal.config.model import Config
from shoal.config.toml.destinations import read_destinations
from shoal.config.toml.nodes import read_nodes
from shoal.config.toml.notify import read_notify
from shoal.config.toml.queues import TomlQueues, check_group
from shoal.config.toml.table import canonical, entries, read_table, unchanged
from shoal.config.yarn.reader import read_yarn_files
from shoal.errors import ConfigError, InvalidArgument
from shoal.scheduler.policy import Policy, Queue, QueueMapping
from shoal.util.units import parse_age

VERSION = 1
_MAX_YARN_FILES = 16


def _file_names(value: object) -> list[str]:
    names = [values.text(name) for name in (value if isinstance(value, list) else [value])]
    if not 0 < len(names) <= _MAX_YARN_FILES:
        raise ConfigError(f"name from 1 to {_MAX_YARN_FILES} XML files.")
    return names


def _lifetime(value: object) -> float:
    if isinstance(value, str) and canonical(value) == "forever":
        return math.inf
    try:
        seconds = parse_age(str(value))
    except InvalidArgument as error:
        raise ConfigError(f'{error} It may also be "forever".') from None
    return values.duration(1)(seconds)


_TOP_KEYS: dict[str, values.Reader[Any]] = {
    "version": unchanged,
    "admins": values.people,
    "yarn": _file_names,
    "mappings_override": values.flag,
    **dict.fromkeys(["queues", "nodes", "labels", "groups", "mappings"], unchanged),
    **dict.fromkeys(["preemption", "retention", "notify", "security", "slurm"], unchanged),
}
_PREEMPTION_KEYS: dict[str, values.Reader[Any]] = {
    "enabled": values.flag,
    "interval": values.duration(0.01),
    "grace": values.duration(),
    "total_per_round": values.fraction,
    "natural_termination_factor": values.fraction,
    "dead_zone": values.factor,
    "observe_only": values.flag,
    "select_for_reservations": values.flag,
    "balance": values.flag,
    "balance_grace": values.duration(),
    "min_run_time": values.duration(),
    "by_priority": values.flag,
}
_MAPPING_KEYS = dict.fromkeys(["user", "group", "queue"], values.text)


def read_toml(document: dict[str, Any], directory: Path) -> Config:
    """Return the config that a TOML document describes.

    The XML files named by its `yarn` key are relative to `directory`.
    """
    _check_version(document)  # first, since a newer format would have keys that are unknown here
    top = read_table("", document, _TOP_KEYS)
    members = _read_groups(top.get("groups", {}))
    if "yarn" not in top:
        base = Config(policy=Policy(root=TomlQueues(members).read(top.get("queues", {}))))
    elif "queues" in top:
        raise ConfigError("yarn: the queues come from the XML. Remove this key, or [queues].")
    else:
        with error_context("yarn"):
            base = read_yarn_files([directory / name for name in top["yarn"]])
    policy = base.policy
    preemption = read_table("preemption", top.get("preemption", {}), _PREEMPTION_KEYS)
    exclusive = _read_labels(top.get("labels", {}))
    security = read_table("security", top.get("security", {}), {"run_as_user": values.flag})
    policy = replace(
        policy,
        run_as_user=security.get("run_as_user", False),
        preemption=replace(policy.preemption, **preemption),
        non_exclusive_labels=frozenset(label for label in exclusive if not exclusive[label]),
        mappings=_read_mappings(top.get("mappings", []), policy.root, members) + policy.mappings,
        mappings_override=top.get("mappings_override", policy.mappings_override),
    )
    labels = {label for queue in policy.root.walk() for label in queue.shares} | set(exclusive)
    retention = read_table("retention", top.get("retention", {}), {"finished_jobs": _lifetime})
    nodes, unstated = read_nodes(top.get("nodes", {}), labels)
    return replace(
        base,
        policy=policy,
        nodes=nodes,
        unstated=unstated,
        keep_jobs=retention.get("finished_jobs", base.keep_jobs),
        notify=read_notify(top.get("notify", {}), directory),
        destinations=read_destinations(top.get("slurm", {}), policy),
        groups=_groups_by_user(members),
        admins=base.admins | frozenset(top.get("admins", ())),
    )


def _check_version(document: dict[str, Any]) -> None:
    given = next((value for key, value in document.items() if canonical(key) == "version"), VERSION)
    with error_context("version"):
        if values.whole(1)(given) > VERSION:
            raise ConfigError(
                f"the file has version {given}, and this shoal reads up to {VERSION}. "
                "Upgrade shoal."
            )


def _read_groups(table: object) -> dict[str, list[str]]:
    members = {}
    for place, group, users in entries("groups", table):
        with error_context(place):
            if isinstance(users, dict):
                raise ConfigError(f'list its users under [groups], as in {group} = ["ana", "bo"].')
            members[values.person(group)] = values.people(users)
    return members


def _groups_by_user(members: dict[str, list[str]]) -> dict[str, tuple[str, ...]]:
    groups: dict[str, dict[str, None]] = {}
    for group, users in members.items():
        for user in users:
            groups.setdefault(user, {})[group] = None
    return {user: tuple(theirs) for user, theirs in groups.items()}


def _read_labels(table: object) -> dict[str, bool]:
    """Read the [labels] table, and return whether each node label is exclusive."""
    exclusive = {}
    for place, name, body in entries("labels", table):
        given = read_table(place, body, {"exclusive": values.flag})
        with error_context(place):
            exclusive[values.label_name(name)] = given.get("exclusive", True)
    return exclusive


def _read_mappings(
    tables: object, root: Queue, groups: Collection[str]
) -> tuple[QueueMapping, ...]:
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise ConfigError(f"mappings: this is {shown(tables)}. Start each rule with [[mappings]].")
    builder, mappings = MappingBuilder(root), []
    for position, table in enumerate(tables, 1):
        place = f"mappings[{position}]"
        given = read_table(place, table, _MAPPING_KEYS)
        with error_context(place):
            if "queue" not in given or len(given) != 2:
                raise ConfigError("give a queue, and either a user or a group.")
            if "group" in given:
                check_group(given["group"], groups)
                mappings.append(builder.make("group", given["group"], given["queue"]))
            else:
                user = "%user" if given["user"] == "*" else given["user"]
                mappings.append(builder.make("user", user, given["queue"]))
    return tuple(mappings)
