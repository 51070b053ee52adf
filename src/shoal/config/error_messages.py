"""Helpers for config errors: the file or key at fault, and what was probably meant."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from shoal.errors import ConfigError, InvalidArgument

_LONGEST_QUOTE = 60
_MAX_LISTED = 8


@contextmanager
def error_context(place: object) -> Iterator[None]:
    """Prefix errors raised in the block with `place` (a file or a key), as one ConfigError."""
    try:
        yield
    except (ConfigError, InvalidArgument) as error:
        raise ConfigError(" ".join(f"{place}: {error}".splitlines())) from None


def shown(value: object) -> str:
    """Return a config value as a user would type it, shortened to fit in an error message."""
    if isinstance(value, dict | list):
        return "a table" if isinstance(value, dict) else "a list"
    if isinstance(value, int) and value.bit_length() > 64:
        return "a huge number"
    text = repr(value) if isinstance(value, str) else str(value).lower()
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "..."


def listed(names: Iterable[str]) -> str:
    """Return the first few names joined by commas, with "..." if there are more."""
    every = list(names)
    return ", ".join(every[:_MAX_LISTED]) + (", ..." if len(every) > _MAX_LISTED else "")


def near_miss(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the known name that `word` most likely misspells, or None if none is close."""
    by_lower = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower()[:200], by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest known name, or else lists the choices."""
    names = list(known)
    if meant := near_miss(word, names):
        return f"Did you mean {meant}?"
    return f"Choose from {listed(names)}." if names else "There is none to choose from."
