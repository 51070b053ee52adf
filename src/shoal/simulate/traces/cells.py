"""Numbers and times as people and spreadsheets write them.

A cell that makes no sense costs its row. One that could mean two things stops the reading, since
the rest of its column is then in doubt too.
"""

import math
import re
import unicodedata
from collections.abc import Callable
from datetime import UTC, datetime
from typing import TypeVar

from dateutil import parser

from shoal.config.messages import shown
from shoal.errors import InvalidArgument
from shoal.resources import parse_duration, parse_size
from shoal.simulate.traces.model import Row, Unusable

T = TypeVar("T")

_LARGEST = 1e15
_LONGEST_CELL = 64
_THOUSANDS_OR_FRACTION = re.compile(r"[1-9]\d{0,2}[,.]\d{3}")
_GROUPED = re.compile(r"[+-]?\d{1,3}([,.'\s])\d{3}(?:\1\d{3})*(?:(?!\1)[,.]\d+)?")
_MINUTES = re.compile(r"\d+:\d\d")


def cell(row: Row, column: str, read: Callable[[str], T], default: T | None = None) -> T:
    """Without a `default`, the row needs it."""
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
    return bool(_THOUSANDS_OR_FRACTION.fullmatch(text))


def refuse_ambiguous(text: str) -> InvalidArgument:
    whole, fraction = re.split("[,.]", text)
    return InvalidArgument(
        f"{text} could be {whole}{fraction} or a fraction. Save the file without separators "
        f"between thousands, and write a fraction as {whole}.{fraction}0."
    )


def number(text: str) -> float:
    """Of any sign."""
    try:
        value = float(text)
    except ValueError:
        if is_ambiguous(text):
            raise refuse_ambiguous(text) from None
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
    if (value := number(text)) < 0:
        raise Unusable("is negative")
    return value


def whole(text: str) -> int:
    if not (value := number(text)).is_integer():
        raise Unusable("is not a whole number")
    return int(value)


def count(text: str) -> int:
    amount(text)
    return whole(text)


def size(text: str) -> int:
    if re.fullmatch(r"[\d.,]*[1-9][\d.,]*", text):
        raise InvalidArgument(f"the size {text} needs a unit, as in {text}MiB.")
    if is_ambiguous(digits := text.rstrip("BbiKkMmGgTtPp ")) and "," in digits:
        raise refuse_ambiguous(digits)
    try:
        return parse_size(text.replace(",", "."))
    except InvalidArgument:
        raise Unusable("is not a size") from None


def seconds(text: str) -> float:
    if not re.search("[:a-df-z]", text.lower()):
        return amount(text)
    if _MINUTES.fullmatch(text):
        raise InvalidArgument(f"{text} could be hours or minutes. Write {text}:00 or 0:{text}.")
    try:
        return parse_duration(text)
    except InvalidArgument:
        raise Unusable("is not a duration") from None


def is_date(text: str) -> bool:
    return bool(re.search(r"\d[-/][\da-z]|\d:\d|[a-z]{3}|\.\d\d?\.", text.lower()))


def moment(text: str) -> float:
    """Seconds since any start, or a date. Only differences matter, so the zone may be left out."""
    if not is_date(text):
        return number(text)
    try:
        date = datetime.fromisoformat(text)
    except ValueError:
        date = _spelled_date(text)
    return date.replace(tzinfo=date.tzinfo or UTC).timestamp()


def _spelled_date(text: str) -> datetime:
    if not re.search(r"\d{4}", text):
        if not re.search(r"\d[-/.: ]\w", text):
            raise Unusable("is not a time")
        raise InvalidArgument(f"{text!r} lacks a full year. Write it like 2026-03-31 14:05:00.")
    # Dots go with the day first everywhere, and a leading year with the month next.
    orders = [False] if text[:4].isdigit() else [True] if "." in text[:3] else [False, True]
    try:
        date, *others = {
            parser.parse(text, dayfirst=order, tzinfos=lambda _, offset: offset or 0)
            for order in orders
        }
    except (ValueError, OverflowError):
        raise Unusable("is not a time") from None
    if others:
        raise InvalidArgument(
            f"{text!r} could have its day or its month first. Write it like 2026-03-31 14:05:00."
        )
    return date
