"""The choice of a queue for a job, and the check of who may submit to it."""

from collections.abc import Sequence

from shoal.errors import JobRejected
from shoal.scheduler.policy import Policy, Queue, QueueMapping

_MAX_LISTED = 20


def choose_queue(policy: Policy, asked: str | None, user: str, groups: Sequence[str]) -> Queue:
    """Return the leaf queue for a job, or raise JobRejected with the valid choices.

    Queue mappings apply if the job names no queue or "default", or if `mappings_override` is set.
    """
    name = asked or "default"
    if policy.mappings_override or name in ("default", "root.default"):
        for mapping in policy.mappings:
            if _matches(mapping, user, groups):
                name = _target(policy, mapping, user, groups) or "default"
                break
    found = find_queues(policy, name)
    leaves = [queue for queue in policy.root.walk() if queue.path and queue.is_leaf]
    if len(found) == 1 and found[0].is_leaf:
        return found[0]
    if len(found) > 1:
        raise JobRejected(f"several queues are named {name!r}. Choose one of: {_listed(found)}.")
    if found:
        below = [queue for queue in found[0].walk() if queue.is_leaf]
        raise JobRejected(
            f"queue {name!r} is a parent, and jobs run only in leaves. "
            f"Choose one of: {_listed(below or leaves)}."
        )
    if not asked and len(leaves) == 1:
        return leaves[0]
    cause = f"there is no queue {name!r}" if asked else "there is no default queue"
    raise JobRejected(f"{cause}. Choose one with --queue: {_listed(leaves)}.")


def find_queues(policy: Policy, name: str) -> list[Queue]:
    """Return the queue with this path, or else the leaves whose path ends in this name."""
    queues = list(policy.root.walk())
    for path in (name, "" if name == "root" else name.removeprefix("root.")):
        if exact := [queue for queue in queues if queue.path == path]:
            return exact
    return [queue for queue in queues if queue.is_leaf and queue.path.rpartition(".")[2] == name]


def may_submit(queue: Queue, user: str, groups: Sequence[str]) -> bool:
    return queue.submitters.allows(user, groups) or queue.admins.allows(user, groups)


def _matches(mapping: QueueMapping, user: str, groups: Sequence[str]) -> bool:
    return mapping.name in (("%user", user) if mapping.kind == "user" else groups)


def _target(policy: Policy, mapping: QueueMapping, user: str, groups: Sequence[str]) -> str | None:
    """Return the path of the leaf that a mapping names for this user, or None if there is none."""
    for secondary in groups[1:] if "%secondary_group" in mapping.queue else [""]:
        words = {"%user": user, "%secondary_group": secondary}
        if groups:
            words["%primary_group"] = groups[0]
        name = ".".join(words.get(word, word) for word in mapping.queue.split("."))
        found = find_queues(policy, name)
        if len(found) == 1 and found[0].is_leaf:
            return found[0].path
    return None


def _listed(queues: list[Queue]) -> str:
    names = ", ".join(queue.path for queue in queues[:_MAX_LISTED])
    return names + (" and more (see `shoal queues`)" if len(queues) > _MAX_LISTED else "")
