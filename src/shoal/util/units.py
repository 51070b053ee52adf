"""Sizes, durations and counts, parsed and formatted as people write them."""

import re
from contextlib import suppress

from shoal.errors import InvalidArgument

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_SIZE = re.compile(rf"{_NUMBER}\s*(b|[kmgtp](?:i?b|i)?)?")
_SPAN = re.compile(rf"{_NUMBER}\s*([a-z]*)\s*")
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)")
_SECONDS = {
    **dict.fromkeys(["ms"], 0.001),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60.0),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600.0),
    **dict.fromkeys(["d", "day", "days"], 86400.0),
}
_LONGEST_TEXT = 64


def counted(number: float, noun: str) -> str:
    """Return a number with its noun, as in `1 worker` or `3 workers`."""
    return f"{number:.10g} {noun}" + ("" if number == 1 else "s")


def parse_size(text: str) -> int:
    """Parse a size such as `512MiB` or `4G` into bytes.

    As in Slurm and YARN, every prefix is a power of 1024.
    """
    match = _SIZE.fullmatch(text.strip().lower()) if len(text) <= _LONGEST_TEXT else None
    if match is None:
        raise InvalidArgument(f"{text!r} is not a size. Write it like 512MiB, 4G or 1.5GiB.")
    number, unit = float(match[1]), match[2]
    if unit is None and number:
        raise InvalidArgument(f"the size {text!r} needs a unit, as in {match[1]}MiB.")
    return round(number * (1 << 10 * "bkmgtp".index(unit[0]))) if unit else 0


def format_size(size: int) -> str:
    power = min(max(abs(size).bit_length() - 1, 0) // 10, 5)
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[power]}"


def parse_duration(text: str) -> float:
    """Parse a duration such as `90`, `15s`, `1h30m`, `01:30:00` or `2-00:00:00` into seconds."""
    plain = text.strip().lower()
    if len(plain) <= _LONGEST_TEXT:
        if clock := _CLOCK.fullmatch(plain):
            days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
            return float(((days * 24 + hours) * 60 + minutes) * 60 + seconds)
        if re.fullmatch(_NUMBER, plain):
            return float(plain)
        spans = _SPAN.findall(plain)
        if spans and not _SPAN.sub("", plain) and all(unit in _SECONDS for _, unit in spans):
            return sum(float(number) * _SECONDS[unit] for number, unit in spans)
    raise InvalidArgument(f"{text!r} is not a duration. Write it like 90s, 1h30m or 01:30:00.")


def parse_age(text: str) -> float:
    """Parse a long duration such as `30d`, `2w` or `1y` into seconds.

    `30` and `6m` are refused, since here they could mean days and months.
    """
    plain = text.strip().lower()
    if long := re.fullmatch(r"(\d{1,9})\s*(w|weeks?|y|years?)", plain):
        return int(long[1]) * (7 if long[2][0] == "w" else 365) * 86400.0
    if not re.fullmatch(r"[\d.]+\s*m?", plain):
        with suppress(InvalidArgument):
            return parse_duration(text)
    raise InvalidArgument(f"{text!r} needs a clear unit. Write it like 45min, 12h, 30d, 2w or 1y.")


def format_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{round(seconds, 2):.3g}s"
    minutes, rest = divmod(round(seconds), 60)
    parts = zip((*divmod(minutes // 60, 24), minutes % 60, rest), "dhms", strict=True)
    return "".join([f"{amount}{unit}" for amount, unit in parts if amount][:2])
