"""Inheritance of queue settings: each queue's own keys combined with its ancestors'."""

from typing import Any

from shoal.config.draft import Dialect, QueueDraft, acl_union, exceeds, with_defaults
from shoal.config.error_messages import listed
from shoal.config.shares import validate_shares
from shoal.errors import ConfigError
from shoal.resources import Resources
from shoal.scheduler.policy import Acl, Queue
from shoal.util.units import format_duration

_INHERITED = (
    "labels",
    "stopped",
    "submitters",
    "ordering",
    "usage_half_life",
    "default_job_priority",
    "max_priority",
    "min_user_percent",
    "user_limit_factor",
    "user_weights",
    "default_time_limit",
    "max_time_limit",
    "max_grace",
    "idle_timeout",
    "protected",
    "protected_within",
)


def resolve(root: QueueDraft, dialect: Dialect) -> Queue:
    """Validate a queue tree as a file states it, and return it with inherited settings."""
    validate_shares(root, dialect)
    return _Resolver(root, dialect).queue(root, {})


class _Resolver:
    """Builds the scheduler's queues from the root down, applying inheritance.

    Settings are passed as dicts of the fields of `Queue`. A field that is absent keeps its default.
    """

    def __init__(self, root: QueueDraft, dialect: Dialect) -> None:
        self._dialect = dialect
        self._cluster_max: Resources | None = root.settings.get("max_allocation")
        self._restricted_labels = {label for draft in root.walk() for label in draft.shares}

    def queue(self, draft: QueueDraft, parent: dict[str, Any]) -> Queue:
        own = draft.settings
        fields = {name: parent[name] for name in _INHERITED if name in parent} | own
        if parent.get("stopped") and not fields["stopped"]:
            raise self._error(
                draft, "stopped", "a queue cannot run under a stopped parent. Remove this key."
            )
        fields["admins"] = acl_union(parent.get("admins", Acl()), own.get("admins", Acl()))
        if self._dialect.is_yarn and draft.path:
            # In YARN, a user may submit if any ancestor allows it. Root allows all by default.
            above = parent.get("submitters", Acl(everyone=True))
            fields["submitters"] = acl_union(above, own.get("submitters", Acl()))
        if "user_weights" in own:
            fields["user_weights"] = parent.get("user_weights", {}) | own["user_weights"]
        self._resolve_max_allocation(draft, parent, fields)
        self._check_labels(draft, parent)
        self._choose_default_label(draft, parent, fields)
        children = tuple(self.queue(child, fields) for child in draft.children)
        self._resolve_time_limits(draft, fields)
        return Queue(path=draft.path, children=children, shares=draft.shares, **fields)

    def _resolve_max_allocation(
        self, draft: QueueDraft, parent: dict[str, Any], fields: dict[str, Any]
    ) -> None:
        own = draft.settings.get("max_allocation")
        if exceeds(own, self._cluster_max):
            raise self._error(
                draft,
                "max_allocation",
                f"{own} is above the whole cluster's limit, {self._cluster_max}. Lower it.",
            )
        fields["max_allocation"] = with_defaults(own, parent.get("max_allocation"))

    def _check_labels(self, draft: QueueDraft, parent: dict[str, Any]) -> None:
        allowed = parent.get("labels")
        if allowed is None or "labels" not in draft.settings:
            return
        own = draft.settings["labels"]
        if beyond := ["*"] if own is None else sorted(own - allowed):
            above = self._dialect.key(draft.path.rpartition(".")[0], "labels")
            raise self._error(
                draft, "labels", f"its parent may not use {listed(beyond)}. Add that to {above}."
            )

    def _choose_default_label(
        self, draft: QueueDraft, parent: dict[str, Any], fields: dict[str, Any]
    ) -> None:
        labels, above = fields.get("labels"), parent.get("labels")
        if "default_label" not in fields:
            inherited = parent.get("default_label", "")
            if self._dialect.is_yarn:
                keeps = labels is None or (above is not None and labels >= above)
            else:
                keeps = self._may_use(labels, inherited)
            fields["default_label"] = inherited if keeps else ""
        label = fields["default_label"]
        if not draft.children and not self._may_use(labels, label):
            key = self._dialect.key(draft.path, "labels")
            raise self._error(
                draft, "default_label", f"the queue may not use label {label}. Add it to {key}."
            )

    def _may_use(self, labels: frozenset[str] | None, label: str) -> bool:
        is_open = not self._dialect.is_yarn and label not in self._restricted_labels
        return not label or labels is None or label in labels or is_open

    def _resolve_time_limits(self, draft: QueueDraft, fields: dict[str, Any]) -> None:
        default, most = fields.get("default_time_limit"), fields.get("max_time_limit")
        if most is None:
            return
        if default and default > most and "default_time_limit" in draft.settings:
            raise self._error(
                draft,
                "default_time_limit",
                f"{format_duration(default)} is above the queue's longest time, "
                f"{format_duration(most)}. Lower it.",
            )
        fields["default_time_limit"] = min(default or most, most)

    def _error(self, draft: QueueDraft, setting: str, message: str) -> ConfigError:
        return ConfigError(f"{self._dialect.key(draft.path, setting)}: {message}")
