"""Readers that convert and validate one config value, for both TOML and YARN's XML.

A reader takes a typed TOML value or a string, and raises ConfigError if it is invalid.
"""

import re
from collections.abc import Callable
from typing import TypeVar

from shoal.config.error_messages import shown, suggestion
from shoal.errors import ConfigError
from shoal.records.jobs import MAX_PRIORITY
from shoal.records.nodes import LABEL_PATTERN
from shoal.util.units import format_duration, parse_duration, parse_size

T = TypeVar("T")
Reader = Callable[[object], T]

LARGEST = 2**31 - 1
_LONGEST_TIME = 100 * 366 * 86400.0
_LARGEST_SIZE = 1 << 60
_NUMBER = re.compile(r"[+-]?(\d{1,30}(\.\d{0,30})?|\.\d{1,30})([eE][+-]?\d{1,2})?")


def number(low: float, high: float, *, unit: str = "") -> Reader[float]:
    """Return a reader of numbers from `low` to `high`. `unit` is an optional suffix, as in 30%."""

    def read(value: object) -> float:
        given = value
        if isinstance(value, str):
            digits = value.strip().lower().removesuffix(unit).strip()
            if _NUMBER.fullmatch(digits):
                value = float(digits)
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise ConfigError(f"{shown(given)} is not a number. Write it like 1 or 0.5.")
        if not low <= value <= high:
            span = f"from {low:.12g} to {high:.12g}"
            raise ConfigError(f"{shown(given)} is out of range. Give a number {span}.")
        return float(value)

    return read


def whole(low: int, high: int = LARGEST) -> Reader[int]:
    """Return a reader of integers from `low` to `high`."""

    def read(value: object) -> int:
        amount = number(low, high)(value)
        if not amount.is_integer():
            raise ConfigError(f"{shown(value)} has a fraction. Give a whole number.")
        return int(amount)

    return read


percent = number(0, 100, unit="%")
weight = number(0, 10_000, unit="w")
fraction = number(0.000_001, 1)
factor = number(0, LARGEST)
priority = whole(-MAX_PRIORITY, MAX_PRIORITY)
cpus = number(0, 10_000_000)
gpus = whole(0, 1_000_000)


def flag(value: object) -> bool:
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and value.strip().lower() in ("true", "false"):
        return value.strip().lower() == "true"
    raise ConfigError(f"write true or false, not {shown(value)}.")


def text(value: object) -> str:
    if not isinstance(value, str):
        raise ConfigError(f"write text in quotes, not {shown(value)}.")
    return value.strip()


def choice(options: dict[str, T]) -> Reader[T]:
    def read(value: object) -> T:
        word = text(value).lower()
        if word not in options:
            raise ConfigError(f"{shown(value)} is not known. {suggestion(word, options)}")
        return options[word]

    return read


def size(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ConfigError(f'write a size such as "8GiB", not {shown(value)}.')
    amount = parse_size(value if isinstance(value, str) else shown(value))
    if amount > _LARGEST_SIZE:
        raise ConfigError(f"{shown(value)} is too large. Give at most 1024PiB.")
    return amount


def duration(shortest: float = 0.0) -> Reader[float]:
    def read(value: object) -> float:
        seconds = parse_duration(value if isinstance(value, str) else shown(value))
        if not shortest <= seconds <= _LONGEST_TIME:
            span = f"from {format_duration(shortest)} to 100 years"
            raise ConfigError(f"{shown(value)} is out of range. Give a time {span}.")
        return seconds

    return read


def _name(kind: str, pattern: str, allowed: str) -> Reader[str]:
    def read(value: object) -> str:
        name = text(value)
        if not re.fullmatch(pattern, name):
            raise ConfigError(f"{shown(value)} cannot be {kind}. Use {allowed}.")
        return name

    return read


queue_name = _name("a queue's name", r"[\w@+-]{1,100}", "1 to 100 letters, digits, - and _")
node_name = _name("a node's name", r"(?a)\w[\w.-]{0,63}", "1 to 64 letters, digits, ., - and _")
label_name = _name("a label", LABEL_PATTERN, "one name of letters, digits, - and _")
address = _name("an address", r"[\w.:%-]{1,255}", "a host name or an IP address")
person = _name("a user or a group", r"[^\s,;*\"'\[\]]{1,255}", "one word for each, without *")


def host(value: object) -> str:
    name = address(value)
    if name.count(":") == 1:
        raise ConfigError(f"{shown(value)} has a port. Give only the host name or IP address.")
    return name


def label(value: object) -> str:
    """Read a node label. The empty string stands for the unlabelled nodes."""
    return text(value) and label_name(value)


def items(value: object) -> list[str]:
    """Read a list of strings, given as a list or as one comma-separated string."""
    entries = value if isinstance(value, list) else [value]
    return [part.strip() for entry in entries for part in text(entry).split(",") if part.strip()]


def people(value: object) -> list[str]:
    """Read a list of user or group names."""
    return [person(name) for name in items(value)]
