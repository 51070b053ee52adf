"""Errors that say where in a config they arose, and what was probably meant."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from shoal.errors import ConfigError, InvalidArgument

_LONGEST_QUOTE = 60
_MOST_LISTED = 8


@contextmanager
def at(place: object) -> Iterator[None]:
    """Put a file or a key in front of the errors of a block."""
    try:
        yield
    except (ConfigError, InvalidArgument) as error:
        raise ConfigError(" ".join(f"{place}: {error}".splitlines())) from None


def shown(value: object) -> str:
    """A value as it would be typed, cut short if it is long."""
    if isinstance(value, dict | list):
        return "a table" if isinstance(value, dict) else "a list"
    if isinstance(value, int) and value.bit_length() > 64:
        return "a huge number"
    text = repr(value) if isinstance(value, str) else str(value).lower()
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "..."


def listed(names: Iterable[str]) -> str:
    every = list(names)
    return ", ".join(every[:_MOST_LISTED]) + (", ..." if len(every) > _MOST_LISTED else "")


def near_miss(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lower = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower()[:200], by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def suggestion(word: str, known: Iterable[str]) -> str:
    names = list(known)
    if meant := near_miss(word, names):
        return f"Did you mean {meant}?"
    return f"Choose from {listed(names)}." if names else "There is none to choose from."
