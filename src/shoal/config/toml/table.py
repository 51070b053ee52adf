"""Reading a TOML table against its allowed keys, with advice on keys that are unknown."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from shoal.config.error_messages import error_context, near_miss, shown
from shoal.config.values import Reader
from shoal.errors import ConfigError

TOP_LEVEL_VALUES = ("version", "admins", "yarn", "mappings_override")
# Other schedulers' names for keys, where they differ too much to be matched as misspellings.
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
    """Return a key in its standard spelling: lower case, with _ for -."""
    return key.strip().lower().replace("-", "_")


def subkey(table: str, key: str) -> str:
    spelled = key if re.fullmatch(r"[\w-]+", key) else json.dumps(key, ensure_ascii=False)
    return f"{table}.{spelled[:120]}" if table else spelled[:120]


def entries(name: str, table: object) -> Iterator[tuple[str, str, Any]]:
    """Yield the full dotted key, the key and the value of each entry of the table `name`."""
    if not isinstance(table, dict):
        raise ConfigError(f"{name}: this is {shown(table)}. Write it as a table, [{name}].")
    for key, value in table.items():
        yield subkey(name, key), key, value


def read_table(name: str, table: object, readers: Mapping[str, Reader[Any]]) -> dict[str, Any]:
    """Read each entry of a table with its key's reader, and return the values by key.

    Keys match in any letter case and with - for _. An unknown or repeated key is an error.
    """
    found = {}
    for place, key, value in entries(name, table):
        with error_context(place):
            known = canonical(key)
            if known not in readers:
                raise ConfigError(f"unknown key. {_advice(known, readers)}")
            if known in found:
                raise ConfigError(f"{known} is set twice. Remove one.")
            found[known] = readers[known](value)
    return found


def unchanged(value: object) -> object:
    """Return a value unchanged. This is the reader for values that are validated later."""
    return value


def _advice(key: str, known: Collection[str]) -> str:
    if key in TOP_LEVEL_VALUES:
        return "Move it to the top of the file, above the first [table]."
    meant = _SYNONYMS[key] if _SYNONYMS.get(key) in known else near_miss(key, known)
    return f"Did you mean {meant}?" if meant else f"The keys here are {', '.join(known)}."
