"""The span of dates that a report covers, in the controller's time zone."""

from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from urllib.parse import urlencode

from dateutil.relativedelta import relativedelta

from shoal.errors import InvalidArgument

EARLIEST, LATEST = date(1970, 1, 1), date(4999, 12, 31)
_DAY = timedelta(days=1)


@dataclass(frozen=True)
class Period:
    """The days from `first` to `last`, both included."""

    first: date
    last: date

    @classmethod
    def parse(cls, first: str, last: str, days: int, today: date) -> "Period":
        """Read a form's two dates. The last defaults to today, and the length to `days`."""
        end = _parse_date(last) or today
        start = _parse_date(first) or max(EARLIEST, end - (days - 1) * _DAY)
        if start > end:
            raise InvalidArgument(f"the first day, {start}, is after the last, {end}. Swap them.")
        return cls(start, end)

    @property
    def days(self) -> int:
        return (self.last - self.first).days + 1

    @property
    def query(self) -> str:
        return urlencode({"from": self.first, "to": self.last})

    def unix_times(self) -> tuple[float, float]:
        """Return the midnights at which it begins and ends."""
        start, end = (datetime.combine(day, time()) for day in (self.first, self.last + _DAY))
        return start.timestamp(), end.timestamp()

    def neighbour(self, direction: int) -> "Period | None":
        """Return the period before (-1) or after (1), or None if that is out of range.

        It has as many days, or as many months if this period is whole months.
        """
        end = self.last + _DAY
        step = relativedelta(days=self.days)
        if self.first.day == end.day == 1:
            step = relativedelta(end, self.first)
        try:
            moved = Period(self.first + step * direction, end + step * direction - _DAY)
        except (OverflowError, ValueError):
            return None
        return moved if moved.first >= EARLIEST and moved.last <= LATEST else None


def common_periods(today: date) -> dict[str, Period]:
    """Return the periods that the page offers, by name. A week begins on Monday."""
    monday, month = today - today.weekday() * _DAY, today.replace(day=1)
    return {
        "Today": Period(today, today),
        "This week": Period(monday, monday + 6 * _DAY),
        "Last week": Period(monday - 7 * _DAY, monday - _DAY),
        "This month": Period(month, month + relativedelta(day=31)),
        "Last month": Period(month - relativedelta(months=1), month - _DAY),
        "30 days": Period(today - 29 * _DAY, today),
        "365 days": Period(today - 364 * _DAY, today),
    }


def _parse_date(text: str) -> date | None:
    if not text.strip():
        return None
    try:
        day = date.fromisoformat(text.strip())
    except ValueError:
        raise InvalidArgument(f"{text[:40]!r} is not a date. Write it as 2026-03-01.") from None
    if not EARLIEST <= day <= LATEST:
        raise InvalidArgument(f"{day} is out of range. Give a date from {EARLIEST} to {LATEST}.")
    return day
