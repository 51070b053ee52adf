"""The [queues] tables."""

from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from shoal.config import values
from shoal.config.draft import MAX_LABELS, MAX_QUEUES, Draft, check_count, child_path, kind_of
from shoal.config.error_messages import at, near_miss, shown, suggestion
from shoal.config.inheritance import resolve
from shoal.config.toml.queue_keys import QUEUE_KEYS, SHARE_KEYS, TABLE_KEYS, share_from
from shoal.config.toml.table import canonical, entries, read_table
from shoal.errors import ConfigError
from shoal.scheduler.policy import Acl, Queue, Share


class TomlQueues:
    is_yarn = False

    def __init__(self, groups: Collection[str]) -> None:
        self._groups = groups
        self._drafts = {"": Draft("")}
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
            self._hand_down_labels(parent)
        return resolve(root, self)

    def _child(self, parent: Draft, name: str) -> Draft:
        path = child_path(parent.path, values.queue_name(name))
        if path not in self._drafts:
            check_count(len(self._drafts), MAX_QUEUES, "queues")
            self._drafts[path] = Draft(path)
            parent.children.append(self._drafts[path])
        return self._drafts[path]

    def _read_queue(self, place: str, draft: Draft, steps: list[str], body: dict[str, Any]) -> None:
        with at(place):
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

    def _read_settings(self, place: str, draft: Draft, given: dict[str, Any]) -> None:
        if share := {key: given.pop(key) for key in SHARE_KEYS if key in given}:
            draft.shares[""] = share_from(place, share)
        labels = given.pop("labels", {})
        if not isinstance(labels, dict):
            with at(f"{place}.labels"):
                labels = {name: {} for name in values.items(labels)}
        for inner, name, body in entries(f"{place}.labels", labels):
            with at(inner):
                label = values.label_name(name)
                check_count(len(labels), MAX_LABELS, "labels")
            draft.shares[label] = share_from(inner, read_table(inner, body, SHARE_KEYS))
        for setting, users, groups in [
            ("submitters", "users", "groups"),
            ("admins", "admins", "admin_groups"),
        ]:
            if users in given or groups in given:
                with at(f"{place}.{groups}"):
                    given[setting] = self._acl(given.pop(users, []), given.pop(groups, []))
        draft.settings = given

    def _acl(self, users: list[str], groups: list[str]) -> Acl:
        for group in groups:
            check_group(group, self._groups)
        if "*" in users:
            return Acl(everyone=True)
        return Acl(users=frozenset(users), groups=frozenset(groups))

    def _complete_capacities(self, parent: Draft) -> None:
        missing = [child for child in parent.children if not _is_given(child.share(""))]
        kinds = {kind_of(child.share("")) for child in parent.children} - {None}
        for child in missing:
            if len(missing) == len(parent.children) and parent.share("").amount is None:
                child.shares[""] = replace(child.share(""), weight=1.0)
            elif child.children or kinds != {"a percent"}:
                # A misspelt parent in [queues.parent.child] would otherwise be a new queue.
                raise ConfigError(
                    f"{self.key(child.path, 'capacity')}: this is missing. Check the queue's name, "
                    "and give it a capacity like its siblings', or 0 for one that only borrows."
                )

    def _hand_down_labels(self, parent: Draft) -> None:
        """Children that are all silent on a label divide it as they do the unlabelled nodes."""
        named = {label for child in parent.children for label in child.shares}
        for child in parent.children:
            plain = child.share("")
            for label in parent.shares:
                if label and label not in named:
                    child.shares[label] = _same_part(plain, parent.shares[label])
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


def _same_part(plain: Share, above: Share) -> Share:
    if plain.amount is not None or above.amount is not None:
        return Share(max_percent=plain.max_percent)  # amounts do not carry over to other nodes
    return replace(plain, max_amount=None)
