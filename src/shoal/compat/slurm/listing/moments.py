"""The times that `sacct --starttime` and `--endtime` take."""

import re
from contextlib import suppress
from datetime import datetime, time, timedelta

from shoal.compat.slurm.messages import UsageError, quoted

_HOURS = {"today": 0, "midnight": 0, "elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}
_SECONDS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 604800}
_RELATIVE = re.compile(r"now(?:([+-]\d{1,9}) ?([a-z]*))?")
_CLOCK = re.compile(r"(?:^|[t -])(\d\d?):(\d\d)(?::(\d\d))? ?([ap]m)?$")
_DATES = ("%Y-%m-%d", "%m/%d/%y", "%m.%d.%y", "%m%d%y")
_DATES_WITHOUT_YEAR = ("%m/%d", "%m.%d", "%m%d")


def parse_moment(text: str, now: datetime) -> float:
    """Return the Unix time of a local time in the past. A time of day alone is the latest one."""
    word = text.strip().lower()
    with suppress(ValueError, OverflowError, OSError):
        if match := _RELATIVE.fullmatch(word):
            units = [n for name, n in _SECONDS.items() if name.startswith(match[2] or "s")]
            if units:
                return now.timestamp() + int(match[1] or 0) * units[0]
        else:
            return _absolute(word, now).timestamp()
    raise UsageError(
        f"Invalid time specification: {quoted(text)}. "
        "Write it as 2026-01-31, 2026-01-31T09:30, 09:30, today or now-2days."
    )


def _absolute(word: str, now: datetime) -> datetime:
    if word in ("yesterday", "tomorrow"):
        return datetime.combine(now + timedelta(days=1 if word == "tomorrow" else -1), time())
    if word in _HOURS:
        clock, day = time(_HOURS[word]), ""
    elif match := _CLOCK.search(word):
        hour = int(match[1]) % 12 + 12 * (match[4] == "pm") if match[4] else int(match[1])
        clock, day = time(hour, int(match[2]), int(match[3] or 0)), word[: match.start()]
    else:
        return datetime.combine(_date(word, now), time())
    if day:
        return datetime.combine(_date(day, now), clock)
    found = datetime.combine(now, clock)
    return found if found <= now else found - timedelta(days=1)


def _date(word: str, now: datetime) -> datetime:
    # Six digits have a year, and four have none.
    forms = [(f"{word} {now.year}", f"{form} %Y") for form in _DATES_WITHOUT_YEAR]
    for value, form in [*forms, *((word, form) for form in _DATES)]:
        with suppress(ValueError):
            return datetime.strptime(value, form)
    raise ValueError(word)
