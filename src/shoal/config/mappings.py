"""Queue mappings (rules that choose a queue by user or group), checked against the queue tree."""

from typing import Literal

from shoal.config import values
from shoal.config.draft import check_count
from shoal.config.error_messages import listed, shown, suggestion
from shoal.errors import ConfigError
from shoal.scheduler.policy import Queue, QueueMapping

MAX_MAPPINGS = 10_000
_PLACEHOLDERS = ("%user", "%primary_group", "%secondary_group")


class MappingBuilder:
    """Builds queue mappings, checking that each targets a queue that can run jobs."""

    def __init__(self, root: Queue) -> None:
        self._made = 0
        self._by_path = {queue.path: queue for queue in root.walk() if queue.path}
        self._by_name: dict[str, list[Queue]] = {}
        for path, queue in self._by_path.items():
            self._by_name.setdefault(path.rpartition(".")[2], []).append(queue)

    def make(self, kind: Literal["user", "group"], name: str, target: str) -> QueueMapping:
        """Return a mapping from the user or group `name` to the queue `target`.

        The part of `target` before any placeholder, such as %user, is expanded to a full queue
        path.
        """
        self._made += 1
        check_count(self._made, MAX_MAPPINGS, "mappings")
        if "%" in values.person(name) and (kind, name) != ("user", "%user"):
            raise ConfigError(f"{shown(name)} is no {kind}. Give a name, or %user for all users.")
        return QueueMapping(kind=kind, name=name, queue=self._target(target))

    def _target(self, target: str) -> str:
        is_full = target.startswith("root.")
        parts = target.removeprefix("root.").split(".")
        for part in parts:
            if "%" in part and part not in _PLACEHOLDERS:
                raise ConfigError(f"{shown(part)} is not known. {suggestion(part, _PLACEHOLDERS)}")
        fixed = next((index for index, part in enumerate(parts) if "%" in part), len(parts))
        if not fixed:
            return ".".join(parts)
        queue = self._find(parts[:fixed], is_full)
        if fixed < len(parts):
            if queue.is_leaf:
                raise ConfigError(f"{queue.path} has no queues below it. Map to {queue.path}.")
        elif not queue.is_leaf:
            leaves = listed(below.path for below in queue.walk() if below.is_leaf) or "a leaf"
            raise ConfigError(f"{queue.path} is a parent, and runs no jobs. Map to {leaves}.")
        return ".".join([queue.path, *parts[fixed:]])

    def _find(self, parts: list[str], is_full: bool) -> Queue:
        path = ".".join(parts)
        if path in self._by_path:
            return self._by_path[path]
        named = [] if is_full else self._by_name.get(parts[-1], [])
        matches = [queue for queue in named if queue.path.endswith(f".{path}")]
        if len(matches) > 1:
            paths = listed(queue.path for queue in matches)
            raise ConfigError(f"several queues are named {path}. Give the full path: {paths}.")
        if not matches:
            raise ConfigError(f"there is no queue {shown(path)}. {suggestion(path, self._by_path)}")
        return matches[0]
