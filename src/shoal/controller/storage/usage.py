"""Accounting of CPU and GPU hours by user and queue.

Usage is stored for each clock hour, and is kept after the jobs are deleted.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from shoal.lifecycle import Charge
from shoal.protocol.api import Usage

HOUR = 3600


class Entry(NamedTuple):
    """One user's usage in one queue during one clock hour."""

    hour: int  # since the Unix epoch
    user: str
    queue: str
    cpu_seconds: float
    gpu_seconds: float


def by_hour(charges: Iterable[Charge]) -> Iterator[Entry]:
    """Split each period in which a user held resources into one entry for each clock hour."""
    for queue, user, start, end, held in charges:
        for hour in range(math.floor(start / HOUR), math.ceil(end / HOUR)):
            seconds = min(end, (hour + 1) * HOUR) - max(start, hour * HOUR)
            yield Entry(hour, user, queue, held.cpus * seconds, held.gpus * seconds)


def hours_between(since: float, until: float) -> range:
    """Return the clock hours, counted from the Unix epoch, that overlap the period."""
    return range(math.floor(since / HOUR), math.ceil(until / HOUR))


def total_by_user_and_queue(entries: Iterable[Entry], hours: range) -> list[Usage]:
    """Sum the entries within `hours` by user and queue, and return them heaviest first."""
    totals: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0, 0.0])
    for hour, user, queue, cpu_seconds, gpu_seconds in entries:
        if hour in hours:
            totals[user, queue][0] += cpu_seconds / HOUR
            totals[user, queue][1] += gpu_seconds / HOUR
    found = [Usage(*who, *amounts) for who, amounts in sorted(totals.items())]
    return sorted(found, key=lambda usage: (-usage.gpu_hours, -usage.cpu_hours))
