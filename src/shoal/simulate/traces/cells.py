"""Parsing the numbers and sizes in a trace's cells, as people and spreadsheets write them.

An invalid cell raises `Unusable`, which skips its row. An ambiguous one, such as 1,500, raises
InvalidArgument and stops the reading, since the rest of its column is then in doubt too.
"""

import math
import re
import unicodedata
from collections.abc import Callable
from typing import TypeVar

from shoal.config.error_messages import shown
from shoal.errors import InvalidArgument
from shoal.simulate.traces.model import Row, Unusable
from shoal.util.units import parse_size

T = TypeVar("T")

_LARGEST = 1e15
_LONGEST_CELL = 64
_THOUSANDS_OR_FRACTION = re.compile(r"[1-9]\d{0,2}[,.]\d{3}")
_GROUPED = re.compile(r"[+-]?\d{1,3}([,.'\s])\d{3}(?:\1\d{3})*(?:(?!\1)[,.]\d+)?")


def cell(row: Row, column: str, read: Callable[[str], T], default: T | None = None) -> T:
    """Return the cell of `row` in `column`, as converted by `read`.

    An empty cell gives `default`. If there is no default, the row is skipped as unusable.
    """
    text = row.get(column) or row.get(column.replace("_", ""))
    if text is None:
        if default is None:
            raise Unusable(f"it has no {column}")
        return default
    try:
        if len(text) > _LONGEST_CELL:
            raise Unusable("is too long")
        return read(unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-"))
    except Unusable as fault:
        raise Unusable(f"its {column}, {shown(text)}, {fault}") from None


def is_ambiguous(text: str) -> bool:
    """Return whether a number's separator could mark thousands or decimals, as in 1,500."""
    return bool(_THOUSANDS_OR_FRACTION.fullmatch(text))


def ambiguity_error(text: str) -> InvalidArgument:
    whole, fraction = re.split("[,.]", text)
    return InvalidArgument(
        f"{text} could be {whole}{fraction} or a fraction. Save the file without separators "
        f"between thousands, and write a fraction as {whole}.{fraction}0."
    )


def number(text: str) -> float:
    """Parse a number of either sign, which may have thousands separators or a decimal comma."""
    try:
        value = float(text)
    except ValueError:
        if is_ambiguous(text):
            raise ambiguity_error(text) from None
        if (grouped := _GROUPED.fullmatch(text)) and not text.startswith("0"):
            text = text.replace(grouped[1], "")
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            value = math.nan
    if not abs(value) < _LARGEST:
        raise Unusable("is not a number")
    return value


def amount(text: str) -> float:
    """Parse a number that is not negative."""
    if (value := number(text)) < 0:
        raise Unusable("is negative")
    return value


def whole(text: str) -> int:
    if not (value := number(text)).is_integer():
        raise Unusable("is not a whole number")
    return int(value)


def count(text: str) -> int:
    """Parse an integer that is not negative."""
    amount(text)
    return whole(text)


def size(text: str) -> int:
    if re.fullmatch(r"[\d.,]*[1-9][\d.,]*", text):
        raise InvalidArgument(f"the size {text} needs a unit, as in {text}MiB.")
    if is_ambiguous(digits := text.rstrip("BbiKkMmGgTtPp ")) and "," in digits:
        raise ambiguity_error(digits)
    try:
        return parse_size(text.replace(",", "."))
    except InvalidArgument:
        raise Unusable("is not a size") from None
