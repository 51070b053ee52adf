"""Accounting of the resources that each user holds in each queue over time.

It feeds usage reports and, like Slurm's fair-share factor, orders the users within a queue.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct, field

from shoal.resources import NOTHING, Resources
from shoal.scheduler import Allocation, Policy, Request, Scheduler

# Usage is tracked in every queue, so that one which is given a half-life starts with a history.
_DEFAULT_HALF_LIFE = 7 * 86400.0
# Reordering users moves every pending job, so with many jobs it is done less often.
_SECONDS_PER_JOB = 0.001


class Charge(NamedTuple):
    """A record for billing: a user held these resources in a queue from `start` to `end`."""

    queue: str
    user: str
    start: float
    end: float
    held: Resources


# Field names are spelt out so that renaming an attribute cannot change the job database.
class Reading(Struct, frozen=True):
    """A user's past usage in a queue as of the time `at`, with exponential decay.

    `remembered` has the decayed amount times seconds of CPU, memory and GPUs.
    """

    queue: str = field(name="queue")
    user: str = field(name="user")
    at: float = field(name="at")
    remembered: tuple[float, float, float] = field(name="remembered", default=(0.0, 0.0, 0.0))


@dataclass(slots=True)
class _Meter:
    """One user's usage in one queue: the last reading, and the resources `held` ever since."""

    reading: Reading
    held: Resources = NOTHING

    def read(self, now: float, half_life: float) -> Reading:
        last, lifetime = self.reading, half_life / math.log(2)
        decayed = -math.expm1(min(0.0, last.at - now) / lifetime)
        cpus, memory, gpus = [
            old * (1 - decayed) + held * lifetime * decayed
            for old, held in zip(last.remembered, self.held, strict=True)
        ]
        return Reading(last.queue, last.user, now, (cpus, memory, gpus))


class Meters:
    """The usage meters of all users in all queues, and the records that are yet to be stored."""

    def __init__(self) -> None:
        self._meters: dict[str, dict[str, _Meter]] = defaultdict(dict)  # by queue and user
        self._half_lives: dict[str, float] = {}  # of the leaves that order their users
        self._ranks: dict[str, dict[str, int]] = {}  # as the scheduler was last told
        self._ordered_at = -math.inf
        self._readings: list[Reading] = []
        self._charges: list[Charge] = []

    def configure(self, policy: Policy) -> None:
        leaves = (queue for queue in policy.root.walk() if queue.is_leaf)
        self._half_lives = {q.path: q.usage_half_life for q in leaves if q.usage_half_life}
        self._ranks = {path: old for path, old in self._ranks.items() if path in self._half_lives}
        self._ordered_at = -math.inf

    def restore(self, reading: Reading) -> None:
        self._meters[reading.queue][reading.user] = _Meter(reading)

    def resume(self, since: float, request: Request, size: Resources | None = None) -> None:
        """Count a worker that was already running when the stored reading was taken."""
        meter = self._meter(since, request)
        meter.held = meter.held.plus(size or request.resources)

    def count(self, now: float, request: Request, allocations: list[Allocation], sign: int) -> None:
        """Record that a job gained allocations (`sign` 1) or lost them (-1)."""
        for size, workers in Counter([each.size for each in allocations]).items():
            self.change(now, request, sign * workers, size)

    def change(
        self, now: float, request: Request, workers: int, size: Resources | None = None
    ) -> None:
        """Record that a job gained this many `workers`, or lost them if the number is negative."""
        meter = self._meter(now, request)
        if now != (last := meter.reading).at:
            if meter.held != NOTHING and now > last.at:
                self._charges.append(Charge(last.queue, last.user, last.at, now, meter.held))
            meter.reading = meter.read(now, self._half_lives.get(last.queue, _DEFAULT_HALF_LIFE))
            self._readings.append(meter.reading)
        meter.held = meter.held.plus(size or request.resources, workers)

    def take_changes(self) -> tuple[list[Reading], list[Charge]]:
        changes = self._readings, self._charges
        self._readings, self._charges = [], []
        return changes

    def unbilled(self, now: float) -> Iterator[Charge]:
        """Yield the usage up to `now` that no stored charge covers yet."""
        for queue, meters in self._meters.items():
            for user, meter in meters.items():
                if meter.held != NOTHING and now > meter.reading.at:
                    yield Charge(queue, user, meter.reading.at, now, meter.held)

    def order_users(self, now: float, scheduler: Scheduler, jobs: int) -> None:
        """Give the scheduler each queue's users, ranked by their decayed past usage.

        A user's usage is the dominant share: the largest fraction of any one resource.
        """
        if not self._half_lives or 0 <= now - self._ordered_at < jobs * _SECONDS_PER_JOB:
            return
        self._ordered_at, total = now, scheduler.total()
        for queue, half_life in self._half_lives.items():
            use = {
                user: _dominant_share(meter.read(now, half_life), total)
                for user, meter in self._meters[queue].items()
            }
            rank_of = {amount: rank for rank, amount in enumerate(sorted({0, *use.values()}))}
            ranks = {user: rank_of[amount] for user, amount in use.items()}
            if ranks != self._ranks.get(queue):
                self._ranks[queue] = ranks
                scheduler.set_past_use(queue, ranks)

    def _meter(self, now: float, request: Request) -> _Meter:
        meters = self._meters[request.queue]
        if request.user not in meters:
            meters[request.user] = _Meter(Reading(request.queue, request.user, now))
            self._readings.append(meters[request.user].reading)
        return meters[request.user]


def _dominant_share(reading: Reading, total: Resources) -> float:
    pairs = zip(reading.remembered, total, strict=True)
    return max((used / capacity for used, capacity in pairs if capacity), default=0.0)
