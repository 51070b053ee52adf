"""Slurm's host lists, such as `gpu[01-03,07],cpu5`."""

import math
import re
from collections.abc import Iterable
from itertools import groupby, product

from shoal.errors import InvalidArgument
from shoal.records.nodes import name_order

MAX_HOSTS = 65_536
_ENTRY = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+")
_BRACKETS = re.compile(r"\[([^\]]*)\]")
_RANGE = re.compile("([0-9]{1,18})(?:-([0-9]{1,18}))?")
_DIGITS = "0123456789"


def expand(text: str) -> list[str]:
    """Return the hosts of a list, in its order. Commas and white space separate its entries."""
    if _ENTRY.sub("", text).replace(",", "").strip():
        raise _invalid(text, "its brackets do not match")
    hosts: list[str] = []
    for entry in _ENTRY.findall(text):
        # The split leaves plain text at even places, and what was in brackets at odd ones.
        parts = [
            _numbers(part, text) if place % 2 else [part]
            for place, part in enumerate(_BRACKETS.split(entry))
        ]
        _check_size(len(hosts) + math.prod(map(len, parts)), text)
        hosts += map("".join, product(*parts))
    return hosts


def fold(hosts: Iterable[str]) -> str:
    """Return the list of these hosts, in their order. Only neighbours with one prefix fold."""
    entries = []
    for (prefix, has_number), group in groupby(hosts, _stem):
        names = list(group)
        if has_number and len(names) > 1:
            entries.append(f"{prefix}[{_ranges([name[len(prefix) :] for name in names])}]")
        else:
            entries += names
    return ",".join(entries)


def in_order(hosts: Iterable[str]) -> list[str]:
    """Return hosts sorted by their prefix and then by their number, so `n9` is before `n10`."""
    return sorted(hosts, key=name_order)


def _stem(host: str) -> tuple[str, bool]:
    prefix = host.rstrip(_DIGITS)
    # Few readers of host lists take an address or a bare number in brackets.
    is_name = bool(prefix.strip(_DIGITS + ".")) and ":" not in prefix
    return prefix, is_name and 0 < len(host) - len(prefix) <= 18


def _ranges(numbers: list[str]) -> str:
    runs: list[list[str]] = []
    for number in numbers:
        if runs and number == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0])):
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else run[0] for run in runs)


def _numbers(ranges: str, text: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        if not (match := _RANGE.fullmatch(part.strip())):
            raise _invalid(text, "brackets hold numbers and ranges, as in gpu[01-03,07]")
        first, last = int(match[1]), int(match[2] or match[1])
        if last < first:
            raise _invalid(text, f"the range {part} falls")
        _check_size(len(numbers) + last - first + 1, text)
        numbers += [str(number).zfill(len(match[1])) for number in range(first, last + 1)]
    return numbers


def _check_size(count: int, text: str) -> None:
    if count > MAX_HOSTS:
        raise _invalid(text, f"it may name at most {MAX_HOSTS} hosts")


def _invalid(text: str, why: str) -> InvalidArgument:
    return InvalidArgument(f"Invalid hostlist: {text[:80]} ({why})")
