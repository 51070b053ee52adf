"""Parsers of the values of Slurm's options. Each raises UsageError with the form that it takes."""

import math
import re
from datetime import datetime, timedelta
from typing import NamedTuple

from shoal.compat.slurm.messages import UsageError, quoted
from shoal.errors import InvalidArgument
from shoal.records import arrays
from shoal.util.signals import parse_signal

MIB = 1 << 20
_N = "([0-9]{1,9})"
_UNITS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 604800}
_NAMED_HOURS = {"midnight": 0, "elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}


class Signal(NamedTuple):
    """The value of `--signal`: what is sent, how long before the limit, and to whom."""

    number: int
    seconds: int
    to_shell: bool


class Gpus(NamedTuple):
    """A number of GPUs, and the types that were named for them."""

    number: int
    types: tuple[str, ...] = ()


def parse_count(text: str, least: int = 1) -> int:
    match = re.fullmatch(r"\s*\+?([0-9]{1,9})([kK]?)\s*", text)
    if not match or (count := int(match[1]) * (1024 if match[2] else 1)) < least:
        raise UsageError(f"{quoted(text)} is not a whole number of {least} or more.")
    return count


def parse_nodes(text: str) -> tuple[int, int]:
    """Return the least and the most nodes of `2` or `2-4`."""
    low, dash, high = text.partition("-")
    if not low or (dash and not high):
        raise UsageError(f"{quoted(text)} is not a number of nodes. Write it as 2 or 2-4.")
    least, most = max(1, parse_count(low, least=0)), parse_count(high or low)
    if most < least:
        raise UsageError(f"the range {text} falls. Write it as {most}-{least}.")
    return least, most


def parse_time(text: str) -> int | None:
    """Return a time limit in seconds, rounded up to a minute, or None for no limit."""
    if text.upper() in ("-1", "UNLIMITED", "INFINITE"):
        return None
    match = re.fullmatch(f"(?:{_N}-)?{_N}(?::{_N})?(?::{_N})?", text)
    if not match:
        raise UsageError(
            f"{quoted(text)} is not a time. Write minutes, M:S, H:M:S, D-H, D-H:M or D-H:M:S, "
            "as in 90 or 1:30:00."
        )
    fields = [int(field) for field in match.groups()[1:] if field]
    units = (3600, 60, 1) if match[1] or len(fields) == 3 else (60, 1)
    seconds = int(match[1] or 0) * 86400 + sum(n * u for n, u in zip(fields, units, strict=False))
    return math.ceil(seconds / 60) * 60 or None


def parse_memory(text: str) -> int:
    """Return a size in bytes, rounded up to a MiB."""
    match = re.fullmatch("([0-9]{1,15})(?:([KMGT])B?)?", text.upper())
    if not match:
        raise UsageError(
            f"{quoted(text)} is not a size. Write a whole number with K, M, G or T, "
            "as in 4G or 1536M."
        )
    return math.ceil((int(match[1]) << 10 * "KMGT".index(match[2] or "M")) / 1024) * MIB


def parse_array(text: str) -> str:
    """Return the indices of `--array` as shoal writes them, which is without brackets."""
    text = re.sub(r"^\[(.*)\](%[0-9]+)?$", r"\1\2", text.strip())
    text = re.sub("%0+$", "", text)  # no limit
    try:
        arrays.parse_array(text)
    except InvalidArgument as error:
        raise UsageError(str(error)) from None
    return text


def parse_signal_option(text: str) -> Signal:
    match = re.fullmatch(r"(?:([BR]{1,2}):)?(\w+)(?:@([0-9]{1,5}))?", text, re.IGNORECASE)
    if not match or int(match[3] or 0) > 65535:
        raise UsageError(
            f"{quoted(text)} is not [B:]SIGNAL[@SECONDS], as in USR1@90. The most seconds is 65535."
        )
    try:
        number = parse_signal(match[2])
    except InvalidArgument as error:
        raise UsageError(str(error)) from None
    return Signal(number, int(match[3] or 60), "B" in (match[1] or "").upper())


def parse_gpus(text: str) -> Gpus:
    """Parse `[type:]count`, or several with commas, as `--gpus` and its like take."""
    return parse_gres(",".join(f"gpu:{part}" for part in text.split(",")))[0]


def parse_gres(text: str) -> tuple[Gpus, list[str]]:
    """Return the GPUs of a `--gres`, and its entries for other resources."""
    counts: dict[str, int] = {}
    others = []
    for entry in filter(None, text.split(",") if text.lower() != "none" else []):
        name = re.sub("^gres[:/]", "", entry)
        if match := re.fullmatch(r"gpu(?::(?![0-9.+-]+$)(\w[\w.+-]*))??(?::([0-9]{1,6}))?", name):
            counts[match[1] or ""] = int(match[2] or 1)
        elif re.match("(mps|shard)(:|$)", name):
            raise UsageError("shoal gives out whole GPUs. Ask for gpu:1.")
        elif re.match(r"(?i)gpus?([^a-z_-]|$)", name) or not re.fullmatch(
            r"[a-zA-Z][\w.:+-]*", name
        ):
            raise UsageError(f"{quoted(entry)} is not gpu[:TYPE][:COUNT], as in gpu:2.")
        else:
            others.append(entry)
    return Gpus(sum(counts.values()), tuple(filter(None, counts))), others


def parse_begin(text: str, now: datetime | None = None) -> float:
    """Return the Unix time of a `--begin`. A time of day that has passed is tomorrow's."""
    now = now or datetime.now()
    try:
        if match := re.fullmatch(r"now(?:\+([0-9]{1,9}) ?([a-z]*))?", text.lower()):
            (unit,) = (n for name, n in _UNITS.items() if name.startswith(match[2] or "s"))
            return now.timestamp() + int(match[1] or 0) * unit
        return _moment(text.lower(), now).timestamp()
    except (ValueError, OverflowError):
        raise UsageError(
            f"{quoted(text)} is not a time. Write it as 16:00, now+2hours or 2030-01-31T08:00."
        ) from None


def _moment(text: str, now: datetime) -> datetime:
    today = now.replace(hour=0, minute=0, second=0, microsecond=0)
    match = re.fullmatch(r"(today|tomorrow|\d+-\d+-\d+|\d+[/.]\d+[/.]\d+|\d{6})?[t -]?(.*)", text)
    if not match or not text:
        raise ValueError(text)
    date, time = match[1], match[2] if match[1] else text
    if date in (None, "today", "tomorrow"):
        day = today + timedelta(days=date == "tomorrow")
    elif "-" in date:
        day = datetime.strptime(date, "%Y-%m-%d")
    else:
        day = datetime.strptime(re.sub("[/.]", "", date), "%m%d%y")
    moment = day + _time_of_day(time) if time else day
    return moment + timedelta(days=1) if date is None and moment < now else moment


def _time_of_day(text: str) -> timedelta:
    if text in _NAMED_HOURS:
        return timedelta(hours=_NAMED_HOURS[text])
    form = ":".join(["%H", "%M", "%S"][: max(2, text.count(":") + 1)])
    if text.endswith(("am", "pm")):
        form = form.replace("%H", "%I") + "%p"
    read = datetime.strptime(text.replace(" ", ""), form)
    return timedelta(hours=read.hour, minutes=read.minute, seconds=read.second)
