"""The workers that have been warned, and by when each must be gone."""

import math
from collections.abc import Iterable

from shoal.scheduler.policy import Preemption


class Marks:
    def __init__(self, least_patience: float = 0.0) -> None:
        self.due: dict[int, float] = {}  # by serial
        self._expiries: dict[int, float] = {}
        self._least_patience = least_patience

    def warn(
        self, picks: Iterable[tuple[int, float]], now: float, settings: Preemption
    ) -> list[int]:
        """Mark the serials, each with its grace, that have no mark yet, and return them."""
        fresh = {serial: grace for serial, grace in picks if serial not in self.due}
        if settings.observe_only:
            return []
        for serial, grace in fresh.items():
            self.set(serial, now + grace, settings)
        return list(fresh)

    def set(self, serial: int, due: float, settings: Preemption) -> None:
        self.due[serial] = due
        self._expiries[serial] = due + max(settings.grace, self._least_patience)

    def forget(self, serial: int) -> None:
        self.due.pop(serial, None)
        self._expiries.pop(serial, None)

    def expire(self, now: float) -> list[int]:
        """Forget and return those that have outstayed their grace by another."""
        expired = [serial for serial, expiry in self._expiries.items() if expiry < now]
        for serial in expired:
            self.forget(serial)
        return expired

    def next_expiry(self) -> float:
        return min(self._expiries.values(), default=math.inf)
