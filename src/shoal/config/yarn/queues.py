"""Reading the queue tree of YARN's capacity-scheduler.xml."""

import bisect
import itertools
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from shoal.config import values
from shoal.config.draft import (
    MAX_QUEUES,
    QueueDraft,
    acl_union,
    check_count,
    child_path,
    exceeds,
    with_defaults,
)
from shoal.config.error_messages import error_context, near_miss
from shoal.config.inheritance import resolve
from shoal.config.yarn import hadoop_properties
from shoal.config.yarn.hadoop_properties import Properties, mebibytes, unless_unset
from shoal.errors import ConfigError
from shoal.resources import Resources
from shoal.scheduler.policy import Acl, Queue, Share

PREFIX = "yarn.scheduler.capacity."
Keys = dict[str, tuple[str, values.Reader[Any]]]

_ANY_QUEUE: Keys = {
    "state": ("stopped", values.choice({"running": False, "stopped": True})),
    "priority": ("priority", values.whole(-values.LARGEST)),
    "max-parallel-apps": ("max_running_jobs", values.whole(0)),
    "disable_preemption": ("protected", values.flag),
    "intra-queue-preemption.disable_preemption": ("protected_within", values.flag),
    "maximum-application-lifetime": ("max_time_limit", values.number(-(10**12), 10**12)),
    "default-application-lifetime": ("default_time_limit", values.number(-(10**12), 10**12)),
}
_USER_LIMITS: Keys = {
    "minimum-user-limit-percent": ("min_user_percent", values.percent),
    "user-limit-factor": ("user_limit_factor", hadoop_properties.user_limit_factor),
}
_LEAF: Keys = {
    **_USER_LIMITS,
    "maximum-applications": ("max_jobs", unless_unset(values.whole(0))),
    "default-application-priority": ("default_job_priority", values.priority),
}
_AUTO_CREATION = ("auto-create-child-queue.enabled", "auto-queue-creation-v2.enabled")
_LEAF_ORDERS = {"fifo": "fifo", "fair": "fair", "fifo-with-partitions": "fifo"}
_LEAF_ORDERS |= {"fifo-for-pending-apps": "fifo"}
# Ambari writes a leaf's policy on parents too, where it has no effect.
_PARENT_ORDERS = {"utilization": False, "priority-utilization": True, "fifo": False, "fair": False}
_SPELLINGS = {
    "max_capacity": "maximum-capacity",
    "allow_zero_sum": "allow-zero-capacity-sum",
    "labels": "accessible-node-labels",
    "default_label": "default-node-label-expression",
    "max_allocation": "maximum-allocation",
    **{field: key for key, (field, _) in _ANY_QUEUE.items()},
}


class YarnQueues:
    """Reads queues from YARN's properties, and spells a setting's key for error messages."""

    is_yarn = True

    def __init__(self, properties: Properties) -> None:
        self._properties = properties
        self._sorted_keys = sorted(properties.given)
        self._count = itertools.count()
        self._has_acls = properties.get("yarn.acl.enable", values.flag) is not False
        self._leaf_defaults = properties.collect(PREFIX, _USER_LIMITS)
        self._parallel = properties.get(PREFIX + "max-parallel-apps", values.whole(0))

    def key(self, path: str, setting: str, label: str = "") -> str:
        queue = f"{PREFIX}root.{path}." if path else f"{PREFIX}root."
        within = f"accessible-node-labels.{label}." if label else ""
        return queue + within + _SPELLINGS.get(setting, setting)

    def read(self, admins: Acl) -> Queue:
        root = self._queue("")
        if not root.children:
            key = self.key("", "queues")
            others = [
                name
                for name in self._sorted_keys
                if name.count(".") == key.count(".") and name != key
            ]
            near = near_miss(key, others[:1000], cutoff=0.95)
            raise ConfigError(
                f"{key}: this is missing. "
                + (f"Is {near} meant to be it?" if near else "List the top queues in it.")
            )
        own = root.settings
        own["admins"] = acl_union(admins, own.get("admins", Acl()))
        own["max_jobs"] = self._properties.get(
            PREFIX + "maximum-applications", unless_unset(values.whole(0))
        )
        largest = self._max_allocation("yarn.scheduler.")
        if exceeds(own.get("max_allocation"), largest):
            raise ConfigError(
                f"{self.key('', 'max_allocation')}: this is above the whole cluster's limit, "
                f"{largest}. Lower it."
            )
        own["max_allocation"] = with_defaults(own.get("max_allocation"), largest)
        return resolve(root, self)

    def _queue(self, path: str) -> QueueDraft:
        get, prefix = self._properties.get, self.key(path, "")
        check_count(next(self._count), MAX_QUEUES, "queues")
        paths = get(prefix + "queues", lambda value: _child_paths(path, value)) or []
        creates = any(get(prefix + key, values.flag) for key in _AUTO_CREATION)
        draft = QueueDraft(path, [self._queue(child) for child in paths])
        draft.allows_zero_sum = bool(get(self.key(path, "allow_zero_sum"), values.flag))
        draft.settings = self._settings(prefix, is_leaf=not (paths or creates))
        if creates:
            draft.settings["is_parent"] = True
        for label in ["", *self._names_under(prefix + "accessible-node-labels.")]:
            with error_context(self.key(path, "*", label)):
                values.label(label)
            draft.shares[label] = self._share(path, label) if path else self._root_share(label)
        labels = get(self.key(path, "labels"), hadoop_properties.accessible_labels, keep_blank=True)
        if labels is not None and path:
            draft.settings["labels"] = None if "*" in labels else labels
        return draft

    def _settings(self, prefix: str, is_leaf: bool) -> dict[str, Any]:
        get = self._properties.get
        given: dict[str, Any] = {
            "max_running_jobs": self._parallel,
            "default_label": get(
                prefix + "default-node-label-expression", values.label, keep_blank=True
            ),
            "max_allocation": self._max_allocation(prefix),
            "user_weights": self._user_weights(prefix + "user-settings.") or None,
        }
        if self._has_acls:
            given["submitters"] = self._acl(prefix + "acl_submit_applications")
            given["admins"] = self._acl(prefix + "acl_administer_queue")
        if is_leaf:
            given |= self._leaf_defaults | self._properties.collect(prefix, _LEAF)
            given["ordering"] = get(prefix + "ordering-policy", values.choice(_LEAF_ORDERS))
        else:
            policy = values.choice(_PARENT_ORDERS)
            given["children_by_priority"] = get(prefix + "ordering-policy", policy)
        given |= self._properties.collect(prefix, _ANY_QUEUE)
        settings = {field: value for field, value in given.items() if value is not None}
        if settings.get("user_limit_factor") == -1:
            del settings["user_limit_factor"]
        for field in ("max_time_limit", "default_time_limit"):
            # A negative lifetime inherits the parent's, and 0 means no limit.
            if (seconds := settings.pop(field, -1)) >= 0:
                settings[field] = seconds or None
        return settings

    def _acl(self, key: str) -> Acl | None:
        return self._properties.get(key, hadoop_properties.acl, keep_blank=True)

    def _share(self, path: str, label: str) -> Share:
        get, given = self._properties.get, self._properties.given
        key, max_key = (self.key(path, name, label) for name in ("capacity", "max_capacity"))
        text = get(key, values.text) or ""
        if "=" in text:
            share = Share(amount=self._properties.amount(key))
        elif text.lower().endswith("w"):
            share = Share(weight=get(key, values.weight))
        else:
            share = Share(percent=get(key, values.percent))
        if "=" in given.get(max_key, ""):
            return replace(share, max_amount=self._properties.amount(max_key))
        most = get(max_key, unless_unset(values.percent))
        return replace(share, max_percent=100.0 if most is None else most)

    def _root_share(self, label: str) -> Share:
        """Return the root queue's share of a node label, which is always 100%.

        A key that sets another capacity for root is reported as ignored.
        """
        for name in ("capacity", "max_capacity"):
            key = self.key("", name, label)
            if self._properties.get(key, values.text) not in (None, "100", "100.0", "-1"):
                self._properties.ignore(key)
        return Share(percent=100.0)

    def _max_allocation(self, prefix: str) -> Resources | None:
        get, key = self._properties.get, prefix + "maximum-allocation"
        cpus = get(f"{key}-vcores", unless_unset(values.cpus))
        memory = get(f"{key}-mb", unless_unset(mebibytes))
        single = Resources.of(cpus or 0, memory or 0)
        return with_defaults(self._properties.amount(key), single if any(single) else None)

    def _user_weights(self, prefix: str) -> dict[str, float]:
        keys = {rest.removesuffix(".weight"): prefix + rest for rest in self._keys_under(prefix)}
        return {
            user: weight
            for user, key in keys.items()
            if key.endswith(".weight")
            and (weight := self._properties.get(key, values.weight)) is not None
        }

    def _names_under(self, prefix: str) -> list[str]:
        """Return each distinct NAME among the keys of the form `prefix` + NAME.REST."""
        rests = (rest.partition(".") for rest in self._keys_under(prefix))
        return list(dict.fromkeys(name for name, dot, _ in rests if name and dot))

    def _keys_under(self, prefix: str) -> Iterator[str]:
        """Yield the rest of each property key that starts with `prefix`."""
        keys = self._sorted_keys
        for index in range(bisect.bisect_left(keys, prefix), len(keys)):
            if not keys[index].startswith(prefix):
                return
            yield keys[index].removeprefix(prefix)


def _child_paths(parent: str, value: object) -> list[str]:
    names = values.items(value)
    check_count(len(names), MAX_QUEUES, "queues")
    if len(set(names)) < len(names):
        raise ConfigError("a queue is listed twice. Remove one.")
    return [child_path(parent, values.queue_name(name)) for name in names]
