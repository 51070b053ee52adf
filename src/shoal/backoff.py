"""Delays between retries, in seconds. The caller owns the deadline and the number of attempts."""

import math
import random
import time
from abc import ABC, abstractmethod
from numbers import Real

from shoal.errors import InvalidArgument

__all__ = ["Backoff", "ExponentialBackoff", "FixedBackoff"]


class Backoff(ABC):
    """The base class of retry policies: a sequence of delays, in seconds."""

    @abstractmethod
    def next_delay(self) -> float:
        """Return the next delay, and move on to the one after it."""

    @abstractmethod
    def reset(self) -> None:
        """Start again from the first delay."""

    def sleep(self) -> None:
        """Sleep for the next delay."""
        time.sleep(self.next_delay())


class FixedBackoff(Backoff):
    """A retry policy that waits `interval` seconds every time."""

    def __init__(self, interval: float) -> None:
        self._interval = _finite("interval", interval)
        if interval < 0:
            raise InvalidArgument(f"interval must be 0 seconds or more, not {interval}")

    @property
    def interval(self) -> float:
        return self._interval

    def next_delay(self) -> float:
        return self._interval

    def reset(self) -> None:
        pass


class ExponentialBackoff(Backoff):
    """A retry policy whose interval grows by `multiplier`, from `initial` up to `maximum`.

    Each delay is drawn uniformly from within `jitter` times the interval on either side of it. As
    in PyTorch's c10d, the cap is on the interval, so a delay can reach `maximum * (1 + jitter)`:
    clients that have all reached the cap still spread out. `rng` is a `random.Random`.
    """

    def __init__(
        self,
        initial: float = 0.5,
        maximum: float = 60.0,
        multiplier: float = 1.5,
        jitter: float = 0.5,
        rng: random.Random | None = None,
    ) -> None:
        self._initial = self._interval = _finite("initial", initial)
        self._maximum = _finite("maximum", maximum)
        self._multiplier = _finite("multiplier", multiplier)
        self._jitter = _finite("jitter", jitter)
        if initial <= 0:
            raise InvalidArgument(f"initial must be above 0 seconds, not {initial}")
        if maximum < initial:
            raise InvalidArgument(f"maximum ({maximum}) must be at least initial ({initial})")
        if not 0 <= jitter < 1:
            raise InvalidArgument(f"jitter must be at least 0 and below 1, not {jitter}")
        if multiplier < 1:
            raise InvalidArgument(f"multiplier must be at least 1, not {multiplier}")
        if rng is not None and not hasattr(rng, "uniform"):
            raise InvalidArgument(f"rng must be a generator such as random.Random(0), not {rng!r}")
        self._rng = random.Random() if rng is None else rng

    @property
    def initial(self) -> float:
        return self._initial

    @property
    def maximum(self) -> float:
        return self._maximum

    @property
    def multiplier(self) -> float:
        return self._multiplier

    @property
    def jitter(self) -> float:
        return self._jitter

    def next_delay(self) -> float:
        interval, spread = self._interval, self._interval * self._jitter
        self._interval = min(interval * self._multiplier, self._maximum)
        return float(self._rng.uniform(interval - spread, interval + spread))

    def reset(self) -> None:
        self._interval = self._initial


def _finite(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise InvalidArgument(f"{name} must be a finite number, not {value!r}")
    return float(value)
