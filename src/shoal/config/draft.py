"""A queue tree as a file states it: before inheritance, and not yet checked as a whole."""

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
class Draft:
    """`settings` holds those fields of `Queue` that were given."""

    path: str
    children: list["Draft"] = field(default_factory=list)
    shares: dict[str, Share] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    allows_zero_sum: bool = False

    @property
    def name(self) -> str:
        return self.path or "root"

    def walk(self) -> Iterator["Draft"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def share(self, label: str) -> Share:
        return self.shares.get(label, Share())


class Dialect(Protocol):
    """Where TOML and YARN's XML differ, once they have been read."""

    is_yarn: bool

    def key(self, path: str, setting: str, label: str = "") -> str:
        """The key in the file for a field of `Queue`, or for capacity or max_capacity."""


def child_path(parent: str, name: str) -> str:
    path = f"{parent}.{name}" if parent else name
    if path.count(".") >= MAX_DEPTH:
        raise ConfigError(f"queues may be nested at most {MAX_DEPTH} deep. Flatten the tree.")
    return path


def check_count(count: int, limit: int, things: str) -> None:
    if count > limit:
        raise ConfigError(f"a config may have at most {limit} {things}. Use fewer.")


def kind_of(share: Share) -> str | None:
    """How a guarantee is given. None if there is none, which goes with siblings of any kind."""
    if share.amount is not None:
        return "an amount"
    if share.weight is not None:
        return "a weight"
    return "a percent" if share.percent else None


def either(first: Acl, second: Acl) -> Acl:
    if first.everyone or second == Acl():
        return first
    if second.everyone:
        return second
    return Acl(users=first.users | second.users, groups=first.groups | second.groups)


def filled(amount: Resources | None, fallback: Resources | None) -> Resources | None:
    """`amount`, with the resources that it leaves at 0 taken from `fallback`."""
    if amount is None or fallback is None:
        return amount or fallback
    return Resources(*(own or other for own, other in zip(amount, fallback, strict=True)))


def exceeds(amount: Resources | None, limit: Resources | None) -> bool:
    """A resource that `limit` leaves at 0 is not limited."""
    if amount is None or limit is None:
        return False
    return any(0 < most < asked for asked, most in zip(amount, limit, strict=True))
