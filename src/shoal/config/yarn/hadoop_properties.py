"""Access to Hadoop XML properties, and readers for YARN's value syntax (ACLs, resources, -1)."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from shoal.config import values
from shoal.config.error_messages import error_context, near_miss, shown
from shoal.errors import ConfigError
from shoal.resources import Resources
from shoal.scheduler.policy import Acl

T = TypeVar("T")

_VARIABLE = re.compile(r"\$\{([^${}\s]+)\}")
_MAX_SUBSTITUTIONS = 20  # as in Hadoop
_LONGEST_EXPANSION = 1 << 16
_RESOURCES = {"memory": "memory", "memory-mb": "memory", "vcores": "cpus", "yarn.io/gpu": "gpus"}


class Properties:
    """The properties of a Hadoop config, with ${...} references expanded on reading.

    Keys that are never read are tracked, so that they can be reported as ignored.
    """

    def __init__(self, given: dict[str, str]) -> None:
        self.given = given
        self._unread = dict.fromkeys(given)

    def get(self, key: str, read: values.Reader[T], *, keep_blank: bool = False) -> T | None:
        """Return the value of `key` as converted by `read`, or None if it is not set.

        A blank value counts as not set, unless `keep_blank` is true.
        """
        if key not in self.given:
            return None
        self._unread.pop(key, None)
        with error_context(key):
            value = self._expanded(self.given[key])
            return read(value) if keep_blank or value.strip() else None

    def collect(
        self, prefix: str, keys: Mapping[str, tuple[str, values.Reader[Any]]]
    ) -> dict[str, Any]:
        """Read several properties under `prefix`, and return those that are set, by field.

        `keys` maps each property's name to its field in the result and its reader.
        """
        found = {field: self.get(prefix + key, read) for key, (field, read) in keys.items()}
        return {field: value for field, value in found.items() if value is not None}

    def ignore(self, what: str) -> None:
        self._unread[what] = None

    def ignored(self) -> tuple[str, ...]:
        return tuple(self._unread)

    def amount(self, key: str) -> Resources | None:
        """Read a property that lists resources, such as `[memory=4096,vcores=4]`.

        Resources other than memory, vcores and yarn.io/gpu are reported as ignored.
        """

        def read(value: object) -> Resources:
            given: dict[str, Any] = {}
            for item in values.items(values.text(value).removeprefix("[").removesuffix("]")):
                name, equals, quantity = (part.strip() for part in item.lower().partition("="))
                if not equals or quantity.endswith(("%", "w")):
                    raise ConfigError(f"{shown(item)} is not an amount. Write it like vcores=4.")
                if field := _RESOURCES.get(name):
                    given[field] = _QUANTITIES[field](quantity)
                elif meant := near_miss(name, _RESOURCES, 0.85 if "/" in name else 0.6):
                    raise ConfigError(f"{shown(name)} is not a resource. Did you mean {meant}?")
                else:
                    self.ignore(f"{key} ({name})")
            return Resources.of(**given)

        return self.get(key, read)

    def _expanded(self, value: str) -> str:
        for _ in range(_MAX_SUBSTITUTIONS):
            if (match := _VARIABLE.search(value)) is None:
                return value
            if match[1] not in self.given:
                raise ConfigError(f"no property is named {shown(match[1])}. Write its value here.")
            self._unread.pop(match[1], None)
            value = value[: match.start()] + self.given[match[1]] + value[match.end() :]
            if len(value) > _LONGEST_EXPANSION:
                break
        raise ConfigError("its ${...} references go on too long. Write the value here.")


def mebibytes(value: object) -> int:
    """Read a memory size as bytes. A number without a unit is in MiB, as in YARN."""
    digits = values.text(value)
    return values.size(digits if digits[-1:].isalpha() else f"{digits}MiB")


_QUANTITIES = {"memory": mebibytes, "cpus": values.cpus, "gpus": values.gpus}


def milliseconds(shortest: int) -> values.Reader[float]:
    """Return a reader that converts at least `shortest` milliseconds to seconds."""
    return lambda value: values.whole(shortest, 10**12)(value) / 1000


def unless_unset(read: values.Reader[T]) -> values.Reader[T | None]:
    """Wrap a reader to return None for -1, which is how YARN writes an unset value."""
    return lambda value: None if re.fullmatch(r"-1(\.0*)?", values.text(value)) else read(value)


def user_limit_factor(value: object) -> float:
    """Read YARN's user-limit-factor.

    -1 (no limit) is returned as it is, because on a leaf queue it overrides the cluster's default.
    """
    factor = unless_unset(values.factor)(value)
    return -1 if factor is None else factor


def acl(value: object) -> Acl:
    """Read a Hadoop ACL, such as `ana,bo ops,ml`: users, then a space, then groups.

    A single space therefore allows nobody, and * allows everyone.
    """
    text = str(value)
    if text.strip() and text.lstrip(" \t").startswith("\n"):
        if text.strip() == "*":
            return Acl(everyone=True)
        raise ConfigError(
            "spaces tell users from groups here. Write it right after <value>: ana,bo ops."
        )
    users, _, groups = text.partition(" ")
    names = values.items(users), values.items(groups)
    if any("*" in part for part in names):
        return Acl(everyone=True)
    return Acl(users=frozenset(names[0]), groups=frozenset(names[1]))


def accessible_labels(value: object) -> frozenset[str]:
    return frozenset(name if name == "*" else values.label(name) for name in values.items(value))
