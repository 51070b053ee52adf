"""A TOML table that knows its own name, and the keys that it may have."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from shoal.config.error_messages import at, near_miss, shown
from shoal.config.values import Reader
from shoal.errors import ConfigError

TOP_LEVEL_VALUES = ("version", "admins", "yarn", "mappings_override")
# What other schedulers call a key, where the spelling is too far off to guess from.
_SYNONYMS = {
    "cores": "cpus",
    "vcores": "cpus",
    "ram": "memory",
    "host": "address",
    "ip": "address",
    "state": "stopped",
    "max": "max_capacity",
    "share": "capacity",
    "half_life": "usage_half_life",
    "acl_submit_applications": "users",
    "acl_administer_queue": "admins",
    "disable_preemption": "protected",
    "max_wait_before_kill": "grace",
    "max_ignored_over_capacity": "dead_zone",
}


def canonical(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def subkey(table: str, key: str) -> str:
    spelled = key if re.fullmatch(r"[\w-]+", key) else json.dumps(key, ensure_ascii=False)
    return f"{table}.{spelled[:120]}" if table else spelled[:120]


def entries(name: str, table: object) -> Iterator[tuple[str, str, Any]]:
    """The full key, the key and the value of each entry."""
    if not isinstance(table, dict):
        raise ConfigError(f"{name}: this is {shown(table)}. Write it as a table, [{name}].")
    for key, value in table.items():
        yield subkey(name, key), key, value


def read_table(name: str, table: object, readers: Mapping[str, Reader[Any]]) -> dict[str, Any]:
    """The values that were given, by canonical key. Letter case and - for _ do not matter."""
    found = {}
    for place, key, value in entries(name, table):
        with at(place):
            known = canonical(key)
            if known not in readers:
                raise ConfigError(f"unknown key. {_advice(known, readers)}")
            if known in found:
                raise ConfigError(f"{known} is set twice. Remove one.")
            found[known] = readers[known](value)
    return found


def as_it_is(value: object) -> object:
    """For a table within a table, which is read later under its own name."""
    return value


def _advice(key: str, known: Collection[str]) -> str:
    if key in TOP_LEVEL_VALUES:
        return "Move it to the top of the file, above the first [table]."
    meant = _SYNONYMS[key] if _SYNONYMS.get(key) in known else near_miss(key, known)
    return f"Did you mean {meant}?" if meant else f"The keys here are {', '.join(known)}."
