"""Amounts of CPU, memory and GPU, and their arithmetic."""

import math
from typing import NamedTuple, Self

from shoal.errors import InvalidArgument
from shoal.util.units import counted, format_size

_new = tuple.__new__  # half the cost of a named tuple's own constructor


# It is stored and sent as a list, so the order of the fields must not change.
class Resources(NamedTuple):
    """Whole numbers only, so that adding and taking away never drifts. Memory is in bytes."""

    millicpus: int = 0
    memory: int = 0
    gpus: int = 0

    @classmethod
    def of(cls, cpus: float = 0, memory: int = 0, gpus: int = 0) -> Self:
        if not math.isfinite(cpus * 1000):
            raise InvalidArgument(f"cpus must be a number such as 4 or 0.5, not {cpus}")
        return cls(round(cpus * 1000), memory, gpus)

    @property
    def cpus(self) -> float:
        whole, rest = divmod(self.millicpus, 1000)
        return self.millicpus / 1000 if rest else whole

    def plus(self, other: "Resources", times: int = 1) -> "Resources":
        cpus, memory, gpus = other
        sums = self[0] + cpus * times, self[1] + memory * times, self[2] + gpus * times
        return _new(Resources, sums)

    def minus(self, other: "Resources") -> "Resources":
        return _new(Resources, (self[0] - other[0], self[1] - other[1], self[2] - other[2]))

    def times(self, count: int) -> "Resources":
        if count == 1:
            return self
        return _new(Resources, (self[0] * count, self[1] * count, self[2] * count))

    def fits_in(self, room: "Resources") -> bool:
        return self[0] <= room[0] and self[1] <= room[1] and self[2] <= room[2]

    def count_in(self, room: "Resources") -> int:
        """How many of these fit in `room`. At least one of the amounts must be above zero."""
        return max(0, min(have // need for need, have in zip(self, room, strict=True) if need))

    def __str__(self) -> str:
        parts = [counted(self.cpus, "CPU")]
        if self.memory:
            parts.append(format_size(self.memory))
        if self.gpus:
            parts.append(counted(self.gpus, "GPU"))
        return ", ".join(parts)


NOTHING = Resources()
