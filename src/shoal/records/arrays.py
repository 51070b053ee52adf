"""The indices of a job array, and the ids of its elements: `12_4` is index 4 of array `12`."""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from shoal.errors import InvalidArgument

MAX_ELEMENTS = 100_000
MAX_INDEX = 999_999_999
JOB_ID = re.compile("[1-9][0-9]{0,17}(?:_(?:0|[1-9][0-9]{0,8}))?")  # of a job, or of an element
_MAX_TEXT = 10 * MAX_ELEMENTS  # room for every index by itself
_RANGE = re.compile("([0-9]{1,18})(?:-([0-9]{1,18})(?::([0-9]{1,18}))?)?")


class ArraySpec(NamedTuple):
    """An array's indices in rising order, and the most elements that may run at once."""

    indices: tuple[int, ...]
    limit: int | None


@lru_cache(maxsize=32)
def parse_array(text: str) -> ArraySpec:
    """Parse a value of `--array`, such as `0-99%10` or `1,3,8-20:4`. Repeated indices merge."""
    too_many = InvalidArgument(
        f"an array may have at most {MAX_ELEMENTS} elements. Split it, or give each more work."
    )
    if len(text) > _MAX_TEXT:
        raise too_many
    listed, has_limit, limit = text.strip().partition("%")
    if has_limit and not (re.fullmatch("[0-9]{1,9}", limit) and int(limit)):
        raise InvalidArgument("the number after % in --array must be 1 or more, as in 0-99%10.")
    indices: list[int] = []
    for part in listed.split(","):
        found = _parse_range(part.strip())
        if len(indices) + len(found) > MAX_ELEMENTS:
            raise too_many
        indices += found
    if max(indices) > MAX_INDEX:
        raise InvalidArgument(f"an index of --array may be at most {MAX_INDEX}.")
    return ArraySpec(tuple(sorted(set(indices))), int(limit) if has_limit else None)


def _parse_range(text: str) -> range:
    if not (match := _RANGE.fullmatch(text)):
        raise InvalidArgument(
            f"--array takes indices such as 0-99%10 or 1,3,8-20:4, and {text[:40]!r} is none."
        )
    first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
    if last < first:
        raise InvalidArgument(f"the range {text} of --array falls. Write it as {last}-{first}.")
    if not step:
        raise InvalidArgument(f"the step in {text} of --array must be 1 or more.")
    return range(first, last + 1, step)


def format_array(indices: Iterable[int], limit: int | None = None) -> str:
    """Return the value of `--array` for these rising indices."""
    runs = ([i for _, i in run] for _, run in groupby(enumerate(indices), lambda p: p[1] - p[0]))
    text = ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"{text}%{limit}" if limit else text


def element_id(array: str, index: int) -> str:
    return f"{array}_{index}"


def base_id(job: str) -> str:
    """Return the id of an element's array. Any other job's id is returned as it is."""
    return job.partition("_")[0]


def index_of(job: str) -> int | None:
    """Return the index in an element's id, or None for any other text."""
    return int(job.partition("_")[2]) if "_" in job and JOB_ID.fullmatch(job) else None
