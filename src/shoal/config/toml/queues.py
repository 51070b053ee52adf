"""Reading the [queues] tables of a TOML config into a queue tree."""

from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from shoal.config import values
from shoal.config.draft import (
    MAX_LABELS,
    MAX_QUEUES,
    QueueDraft,
    capacity_kind,
    check_count,
    child_path,
)
from shoal.config.error_messages import error_context, near_miss, shown, suggestion
from shoal.config.inheritance import resolve
from shoal.config.toml.queue_keys import QUEUE_KEYS, SHARE_KEYS, TABLE_KEYS, share_from
from shoal.config.toml.table import canonical, entries, read_table
from shoal.errors import ConfigError
from shoal.scheduler.policy import Acl, Queue, Share


class TomlQueues:
    """Reads the [queues] tables, and spells a setting's TOML key for error messages."""

    is_yarn = False

    def __init__(self, groups: Collection[str]) -> None:
        self._groups = groups
        self._drafts = {"": QueueDraft("")}
        self._given: set[str] = set()

    def key(self, path: str, setting: str, label: str = "") -> str:
        return ".".join(["queues", path or "root", *(["labels", label] if label else []), setting])

    def read(self, table: object) -> Queue:
        root = self._drafts[""]
        for place, name, body in entries("queues", table):
            if not isinstance(body, dict):
                raise ConfigError(
                    f"{place}: put a queue's keys under [queues.NAME], and those for all queues "
                    "under [queues.root]."
                )
            parts = name.split(".")
            self._read_queue(place, root, parts[1:] if parts[0] == "root" else parts, body)
        if root.shares:
            raise ConfigError("queues.root: it has all of every node. Remove capacity and labels.")
        if not root.children:
            self._child(root, "default").shares[""] = Share(percent=100.0)
        for parent in root.walk():
            self._complete_capacities(parent)
            self._inherit_labels(parent)
        return resolve(root, self)

    def _child(self, parent: QueueDraft, name: str) -> QueueDraft:
        path = child_path(parent.path, values.queue_name(name))
        if path not in self._drafts:
            check_count(len(self._drafts), MAX_QUEUES, "queues")
            self._drafts[path] = QueueDraft(path)
            parent.children.append(self._drafts[path])
        return self._drafts[path]

    def _read_queue(
        self, place: str, draft: QueueDraft, steps: list[str], body: dict[str, Any]
    ) -> None:
        with error_context(place):
            for step in steps:
                draft = self._child(draft, step)
        own = {}
        for inner, key, value in entries(place, body):
            if not isinstance(value, dict) or canonical(key) in TABLE_KEYS:
                own[key] = value
            elif meant := near_miss(key, TABLE_KEYS, cutoff=0.82):
                raise ConfigError(
                    f"{inner}: unknown key. Did you mean {meant}? "
                    f'For a queue of this name, write [queues."{draft.name}.{key}"].'
                )
            else:
                self._read_queue(inner, draft, key.split("."), value)
        if own:
            if draft.path in self._given:
                raise ConfigError(f"{place}: queue {draft.name} has two tables. Join them.")
            self._given.add(draft.path)
            self._read_settings(place, draft, read_table(place, own, QUEUE_KEYS))

    def _read_settings(self, place: str, draft: QueueDraft, given: dict[str, Any]) -> None:
        if share := {key: given.pop(key) for key in SHARE_KEYS if key in given}:
            draft.shares[""] = share_from(place, share)
        labels = given.pop("labels", {})
        if not isinstance(labels, dict):
            with error_context(f"{place}.labels"):
                labels = {name: {} for name in values.items(labels)}
        for inner, name, body in entries(f"{place}.labels", labels):
            with error_context(inner):
                label = values.label_name(name)
                check_count(len(labels), MAX_LABELS, "labels")
            draft.shares[label] = share_from(inner, read_table(inner, body, SHARE_KEYS))
        for setting, users, groups in [
            ("submitters", "users", "groups"),
            ("admins", "admins", "admin_groups"),
        ]:
            if users in given or groups in given:
                with error_context(f"{place}.{groups}"):
                    given[setting] = self._acl(given.pop(users, []), given.pop(groups, []))
        draft.settings = given

    def _acl(self, users: list[str], groups: list[str]) -> Acl:
        for group in groups:
            check_group(group, self._groups)
        if "*" in users:
            return Acl(everyone=True)
        return Acl(users=frozenset(users), groups=frozenset(groups))

    def _complete_capacities(self, parent: QueueDraft) -> None:
        """Give equal weights to children that all omit their capacity.

        Otherwise only a leaf whose siblings use percents may omit it.
        """
        missing = [child for child in parent.children if not _is_given(child.share(""))]
        kinds = {capacity_kind(child.share("")) for child in parent.children} - {None}
        for child in missing:
            if len(missing) == len(parent.children) and parent.share("").amount is None:
                child.shares[""] = replace(child.share(""), weight=1.0)
            elif child.children or kinds != {"a percent"}:
                # A misspelt parent in [queues.parent.child] would otherwise be a new queue.
                raise ConfigError(
                    f"{self.key(child.path, 'capacity')}: this is missing. Check the queue's name, "
                    "and give it a capacity like its siblings', or 0 for one that only borrows."
                )

    def _inherit_labels(self, parent: QueueDraft) -> None:
        """Pass `parent`'s node labels on to its children, and set which each may use.

        If no child names a label, they divide it in the same proportions as the unlabelled nodes.
        """
        named = {label for child in parent.children for label in child.shares}
        for child in parent.children:
            plain = child.share("")
            for label in parent.shares:
                if label and label not in named:
                    child.shares[label] = _label_share(plain, parent.shares[label])
            if named - {""} or parent.settings.get("labels") is not None:
                child.settings["labels"] = frozenset(child.shares) - {""}
        if not parent.path and any(set(draft.shares) - {""} for draft in parent.walk()):
            for child in parent.children:
                child.settings.setdefault("labels", frozenset())


def check_group(group: str, groups: Collection[str]) -> None:
    if group not in groups:
        advice = suggestion(group, groups) if groups else f'Add {group} = ["ana", "bo"] there.'
        raise ConfigError(f"[groups] has no group {shown(group)}. {advice}")


def _is_given(share: Share) -> bool:
    return (share.percent, share.weight, share.amount) != (None, None, None)


def _label_share(plain: Share, above: Share) -> Share:
    """Return a child's share of a label, copied from `plain`, its share of unlabelled nodes.

    `above` is the parent's share of that label.
    """
    if plain.amount is not None or above.amount is not None:
        return Share(max_percent=plain.max_percent)  # amounts do not carry over to other nodes
    return replace(plain, max_amount=None)
