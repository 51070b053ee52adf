"""What each user holds in each queue, over time. It is billed, and orders a queue's users."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct, field

from shoal.resources import NOTHING, Resources
from shoal.scheduler import Policy, Request, Scheduler

# Every queue remembers, so that one which is given a half-life has a past to begin with.
_USUAL_HALF_LIFE = 7 * 86400.0
# A new order moves every waiting job, so with many jobs it is looked for less often.
_SECONDS_PER_JOB = 0.001


class Charge(NamedTuple):
    queue: str
    user: str
    start: float
    end: float
    held: Resources


# Field names are spelt out so that renaming an attribute cannot change the job database.
class Reading(Struct, frozen=True):
    """Each resource's amount times seconds, as much of it as has not faded by the time `at`."""

    queue: str = field(name="queue")
    user: str = field(name="user")
    at: float = field(name="at")
    remembered: tuple[float, float, float] = field(name="remembered", default=(0.0, 0.0, 0.0))


@dataclass(slots=True)
class _Meter:
    """What is `held` has not changed since the reading."""

    reading: Reading
    held: Resources = NOTHING

    def read(self, now: float, half_life: float) -> Reading:
        last, lifetime = self.reading, half_life / math.log(2)
        faded = -math.expm1(min(0.0, last.at - now) / lifetime)
        cpus, memory, gpus = [
            old * (1 - faded) + held * lifetime * faded
            for old, held in zip(last.remembered, self.held, strict=True)
        ]
        return Reading(last.queue, last.user, now, (cpus, memory, gpus))


class Meters:
    def __init__(self) -> None:
        self._meters: dict[str, dict[str, _Meter]] = defaultdict(dict)  # by queue and user
        self._half_lives: dict[str, float] = {}  # of the leaves that order their users
        self._places: dict[str, dict[str, int]] = {}  # as the scheduler was last told
        self._ordered_at = -math.inf
        self._readings: list[Reading] = []
        self._charges: list[Charge] = []

    def configure(self, policy: Policy) -> None:
        leaves = (queue for queue in policy.root.walk() if queue.is_leaf)
        self._half_lives = {q.path: q.usage_half_life for q in leaves if q.usage_half_life}
        self._places = {path: old for path, old in self._places.items() if path in self._half_lives}
        self._ordered_at = -math.inf

    def restore(self, reading: Reading) -> None:
        self._meters[reading.queue][reading.user] = _Meter(reading)

    def resume(self, since: float, request: Request) -> None:
        """Count a worker that was there at the restored reading."""
        meter = self._meter(since, request)
        meter.held = meter.held.plus(request.resources)

    def change(self, now: float, request: Request, workers: int) -> None:
        meter = self._meter(now, request)
        if now != (last := meter.reading).at:
            if meter.held != NOTHING and now > last.at:
                self._charges.append(Charge(last.queue, last.user, last.at, now, meter.held))
            meter.reading = meter.read(now, self._half_lives.get(last.queue, _USUAL_HALF_LIFE))
            self._readings.append(meter.reading)
        meter.held = meter.held.plus(request.resources, workers)

    def take_changes(self) -> tuple[list[Reading], list[Charge]]:
        changes = self._readings, self._charges
        self._readings, self._charges = [], []
        return changes

    def unbilled(self, now: float) -> Iterator[Charge]:
        for queue, meters in self._meters.items():
            for user, meter in meters.items():
                if meter.held != NOTHING and now > meter.reading.at:
                    yield Charge(queue, user, meter.reading.at, now, meter.held)

    def order_users(self, now: float, scheduler: Scheduler, jobs: int) -> None:
        """Tell the scheduler who has used least, by the largest share of any one resource."""
        if not self._half_lives or 0 <= now - self._ordered_at < jobs * _SECONDS_PER_JOB:
            return
        self._ordered_at, total = now, scheduler.total()
        for queue, half_life in self._half_lives.items():
            use = {
                user: _dominant(meter.read(now, half_life), total)
                for user, meter in self._meters[queue].items()
            }
            place_of = {amount: place for place, amount in enumerate(sorted({0, *use.values()}))}
            places = {user: place_of[amount] for user, amount in use.items()}
            if places != self._places.get(queue):
                self._places[queue] = places
                scheduler.set_past_use(queue, places)

    def _meter(self, now: float, request: Request) -> _Meter:
        meters = self._meters[request.queue]
        if request.user not in meters:
            meters[request.user] = _Meter(Reading(request.queue, request.user, now))
            self._readings.append(meters[request.user].reading)
        return meters[request.user]


def _dominant(reading: Reading, total: Resources) -> float:
    pairs = zip(reading.remembered, total, strict=True)
    return max((used / there for used, there in pairs if there), default=0.0)
