"""The controller's time zone, in a form that a browser can apply to past times."""

import time
from bisect import bisect_left
from itertools import pairwise

_WEEK = 7 * 86400  # no zone changes its offset twice in one
_WEEKS = 5 * 52


def utc_offsets(now: float) -> list[tuple[int, int]]:
    """Return the zone's offsets in the last five years, oldest first, each with its start."""
    weeks = range(int(now) - _WEEKS * _WEEK, int(now) + 1, _WEEK)
    offsets = [(weeks[0], _offset_at(weeks[0]))]
    for start, end in pairwise(weeks):
        if (offset := _offset_at(end)) != offsets[-1][1]:
            seconds = range(start, end + 1)
            first = bisect_left(seconds, True, key=lambda at: _offset_at(at) != offsets[-1][1])
            offsets.append((seconds[first], offset))
    return offsets


def _offset_at(moment: int) -> int:
    return time.localtime(moment).tm_gmtoff
