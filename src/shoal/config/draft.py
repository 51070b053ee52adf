"""The queue tree as a config file states it, before inheritance and validation."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from shoal.errors import ConfigError
from shoal.resources import Resources
from shoal.scheduler.policy import Acl, Share

MAX_QUEUES = 10_000
MAX_DEPTH = 20
MAX_LABELS = 200


@dataclass
class QueueDraft:
    """One queue as the config file states it, with its children.

    `shares` has its capacity for each node label ("" for unlabelled nodes). `settings` has only the
    fields of the scheduler's `Queue` that the file sets.
    """

    path: str
    children: list["QueueDraft"] = field(default_factory=list)
    shares: dict[str, Share] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    allows_zero_sum: bool = False

    @property
    def name(self) -> str:
        return self.path or "root"

    def walk(self) -> Iterator["QueueDraft"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def share(self, label: str) -> Share:
        return self.shares.get(label, Share())


class Dialect(Protocol):
    """The differences between TOML and YARN's XML that remain after a file is parsed."""

    is_yarn: bool

    def key(self, path: str, setting: str, label: str = "") -> str:
        """Return the file's key for a queue's setting, for use in an error message.

        `setting` is a field of the scheduler's `Queue`, or capacity or max_capacity.
        """


def child_path(parent: str, name: str) -> str:
    path = f"{parent}.{name}" if parent else name
    if path.count(".") >= MAX_DEPTH:
        raise ConfigError(f"queues may be nested at most {MAX_DEPTH} deep. Flatten the tree.")
    return path


def check_count(count: int, limit: int, things: str) -> None:
    if count > limit:
        raise ConfigError(f"a config may have at most {limit} {things}. Use fewer.")


def capacity_kind(share: Share) -> str | None:
    """Return how a capacity is stated: "an amount", "a weight" or "a percent".

    The result is None for no capacity or 0%, which may have siblings of any kind.
    """
    if share.amount is not None:
        return "an amount"
    if share.weight is not None:
        return "a weight"
    return "a percent" if share.percent else None


def acl_union(first: Acl, second: Acl) -> Acl:
    if first.everyone or second == Acl():
        return first
    if second.everyone:
        return second
    return Acl(users=first.users | second.users, groups=first.groups | second.groups)


def with_defaults(amount: Resources | None, fallback: Resources | None) -> Resources | None:
    """Return `amount`, with each resource that it leaves at 0 taken from `fallback`."""
    if amount is None or fallback is None:
        return amount or fallback
    return Resources(*(own or other for own, other in zip(amount, fallback, strict=True)))


def exceeds(amount: Resources | None, limit: Resources | None) -> bool:
    """Return whether any resource in `amount` is above `limit`, where 0 means no limit."""
    if amount is None or limit is None:
        return False
    return any(0 < most < asked for asked, most in zip(amount, limit, strict=True))
