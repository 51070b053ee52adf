"""Preemption marks: which workers have been told to stop, and by when."""

import math
from collections.abc import Iterable

from shoal.scheduler.policy import Preemption


class Marks:
    """The deadlines of the workers that are marked for preemption, by allocation serial.

    A mark expires one more grace period after its deadline, or `min_overdue_time` seconds after it
    if that is longer.
    """

    def __init__(self, min_overdue_time: float = 0.0) -> None:
        self.due: dict[int, float] = {}  # by serial
        self._expiries: dict[int, float] = {}
        self._min_overdue_time = min_overdue_time

    def copy(self) -> "Marks":
        marks = Marks(self._min_overdue_time)
        marks.due, marks._expiries = dict(self.due), dict(self._expiries)
        return marks

    def mark_new(
        self, victims: Iterable[tuple[int, float]], now: float, settings: Preemption
    ) -> list[int]:
        """Mark the (serial, grace) victims that have no mark yet, and return their serials.

        With `observe_only`, nothing is marked.
        """
        fresh = {serial: grace for serial, grace in victims if serial not in self.due}
        if settings.observe_only:
            return []
        for serial, grace in fresh.items():
            self.set(serial, now + grace, settings)
        return list(fresh)

    def set(self, serial: int, due: float, settings: Preemption) -> None:
        self.due[serial] = due
        self._expiries[serial] = due + max(settings.grace, self._min_overdue_time)

    def forget(self, serial: int) -> None:
        self.due.pop(serial, None)
        self._expiries.pop(serial, None)

    def expire(self, now: float) -> list[int]:
        """Drop the marks of workers that are long past their deadline, and return their serials."""
        expired = [serial for serial, expiry in self._expiries.items() if expiry < now]
        for serial in expired:
            self.forget(serial)
        return expired

    def next_expiry(self) -> float:
        return min(self._expiries.values(), default=math.inf)
