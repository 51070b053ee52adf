"""Parsing the durations and timestamps in a trace, as people and spreadsheets write them.

An invalid value raises `Unusable`, which skips its row. An ambiguous one raises InvalidArgument,
which stops the reading.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime

from dateutil import parser

from shoal.errors import InvalidArgument
from shoal.simulate.traces.cells import amount, number
from shoal.simulate.traces.model import Unusable
from shoal.util.units import parse_duration

_ADVICE = "Write it like 2026-03-31 14:05:00."
_MINUTES = re.compile(r"\d+:\d\d")
_WITH_UNITS = re.compile(r"([\d.]+ ?(?:[dhms]|(?:day|hour|hr|min|minute|sec|second)s?) ?)+", re.I)
_DAY_NUMBERS = range(36_526, 55_000)  # a spreadsheet's serial numbers for 2000 to 2050
_COMPACT_DATE = re.compile(r"20\d\d(0[1-9]|1[0-2])[0-3]\d\.0")
_LATEST = 1e11


def seconds(text: str) -> float:
    """Parse a duration, such as 90, 1m30s or 01:30:00, as seconds."""
    if not re.search("[:a-df-z]", text.lower()):
        return amount(text)
    if _MINUTES.fullmatch(text):
        raise InvalidArgument(f"{text} could be hours or minutes. Write {text}:00 or 0:{text}.")
    try:
        return parse_duration(text)
    except InvalidArgument:
        raise Unusable("is not a duration") from None


def is_date(text: str) -> bool:
    has_date_syntax = re.search(r"\d[-/][\da-z]|\d:\d|[a-z]{3}|\.\d\d?\.", text.lower())
    return bool(has_date_syntax) and not _WITH_UNITS.fullmatch(text)


def timestamp(text: str) -> float:
    """Parse a date, or an offset from any origin, as seconds.

    A date without a time zone is taken as UTC, since only the differences between times matter.
    """
    if is_date(text):
        date = _date(text)
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
    if (value := seconds(text) if _WITH_UNITS.fullmatch(text) else number(text)) > _LATEST:
        raise InvalidArgument(f"{text} is too large to be seconds. Give seconds, or a date.")
    return value


def other_meaning(timestamps: Sequence[float]) -> str | None:
    """Return what a column of bare numbers may mean other than seconds, or None."""
    if all(int(each) in _DAY_NUMBERS for each in timestamps) and any(
        each % 1 for each in timestamps
    ):
        return "a spreadsheet's count of days"
    if all(_COMPACT_DATE.fullmatch(str(each)) for each in timestamps):
        return "a date without its dashes"
    return None


def _date(text: str) -> datetime:
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    if not re.search(r"\d{4}", text):
        if not re.search(r"\d[-/.: ]\w", text):
            raise Unusable("is not a time")
        raise InvalidArgument(f"{text!r} lacks a full year. {_ADVICE}")

    def zone(name: str | None, offset: int | None) -> int:
        # An abbreviation can mean several zones, and programs disagree on the sign of UTC+2.
        if (name and offset is None) or re.search(r"(?i)(utc|gmt)[+-]", text):
            raise InvalidArgument(
                f"{text!r} has an unclear zone. Drop it, or write it like +02:00."
            )
        return offset or 0

    # A date with dots has its day first, and one that starts with the year has its month next.
    orders = [False] if text[:4].isdigit() else [True] if "." in text[:3] else [False, True]
    try:
        date, *others = {parser.parse(text, dayfirst=order, tzinfos=zone) for order in orders}
    except InvalidArgument:
        raise
    except (ValueError, OverflowError):
        raise Unusable("is not a time") from None
    if others:
        raise InvalidArgument(f"{text!r} could have its day or its month first. {_ADVICE}")
    return date
