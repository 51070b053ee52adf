"""The keys of a queue's TOML table, each with the function that reads its value."""

from typing import Any

from msgspec.structs import replace

from shoal.config import values
from shoal.config.error_messages import shown
from shoal.config.toml.table import canonical, read_table, unchanged
from shoal.errors import ConfigError
from shoal.resources import Resources
from shoal.scheduler.policy import Share


def _amount(value: object) -> Resources:
    if not isinstance(value, dict):
        raise ConfigError(f'write it like {{ cpus = 4, memory = "8GiB" }}, not {shown(value)}.')
    readers = {"cpus": values.cpus, "memory": values.size, "gpus": values.gpus}
    given = read_table("", value, readers)
    if not any(given.values()):
        raise ConfigError("name some cpus, memory or gpus above 0.")
    return Resources.of(**given)


def _capacity(value: object) -> Share:
    if isinstance(value, dict):
        return Share(amount=_amount(value))
    if isinstance(value, str) and value.strip().lower().endswith("w"):
        return Share(weight=values.weight(value))
    return Share(percent=values.percent(value))


def _users(value: object) -> list[str]:
    return [name if name == "*" else values.person(name) for name in values.items(value)]


def _user_weights(value: object) -> dict[str, float]:
    if not isinstance(value, dict):
        raise ConfigError(f"write it like {{ ana = 2 }}, not {shown(value)}.")
    return {values.person(user): values.weight(weight) for user, weight in value.items()}


def _or_none(read: values.Reader[Any]) -> values.Reader[Any]:
    """Wrap a reader to accept "none", which lifts an inherited limit. TOML has no null."""
    return lambda value: (
        None if isinstance(value, str) and canonical(value) == "none" else read(value)
    )


SHARE_KEYS: dict[str, values.Reader[Any]] = {
    "capacity": _capacity,
    "weight": lambda value: Share(weight=values.weight(value)),
    "max_capacity": lambda value: (_amount if isinstance(value, dict) else values.percent)(value),
}
QUEUE_KEYS: dict[str, values.Reader[Any]] = {
    **SHARE_KEYS,
    "labels": unchanged,
    "default_label": values.label,
    "users": _users,
    "groups": values.people,
    "admins": _users,
    "admin_groups": values.people,
    "stopped": values.flag,
    "is_parent": values.flag,
    "ordering": values.choice({"fifo": "fifo", "fair": "fair"}),
    "usage_half_life": _or_none(values.duration(1)),
    "children_by_priority": values.flag,
    "priority": values.priority,
    "default_job_priority": values.priority,
    "max_priority": _or_none(values.priority),
    "min_user_percent": values.percent,
    "user_limit_factor": _or_none(values.number(0.001, values.LARGEST)),
    "user_weights": _user_weights,
    "max_allocation": _amount,
    "max_jobs": values.whole(0),
    "max_running_jobs": values.whole(0),
    "default_time_limit": _or_none(values.duration(0.01)),
    "max_time_limit": _or_none(values.duration(0.01)),
    "max_grace": _or_none(values.duration()),
    "idle_timeout": _or_none(values.duration(1)),
    "protected": values.flag,
    "protected_within": values.flag,
}
# The keys whose values may be tables. Any other table within a queue is a child queue.
TABLE_KEYS = ("labels", "capacity", "max_capacity", "max_allocation", "user_weights")


def share_from(place: str, given: dict[str, Any]) -> Share:
    """Return the share that a table's capacity, weight and max_capacity keys describe."""
    if "capacity" in given and "weight" in given:
        raise ConfigError(f"{place}.weight: the queue has a capacity too. Remove one of them.")
    share: Share = given.get("capacity") or given.get("weight") or Share()
    most = given.get("max_capacity", 100.0)
    if isinstance(most, Resources):
        return replace(share, max_amount=most)
    return replace(share, max_percent=most)
