"""Amounts of CPU, memory and GPU, and all arithmetic that depends on what the kinds are.

Other modules use the methods here, read a field by name, or loop over `KINDS`. The methods that the
scheduler calls most spell out each kind, because a loop costs about three times as much.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from shoal.errors import InvalidArgument
from shoal.util.units import counted, format_size

_new = tuple.__new__  # half the cost of a named tuple's own constructor

PerKind = Sequence[float]  # one number for each kind of resource, in the order of `KINDS`


# It is stored and sent as a list, so the order of the fields must not change.
class Resources(NamedTuple):
    """An amount of CPU (in thousandths), memory (in bytes) and GPUs.

    The fields are integers, so that repeated adding and subtracting never drifts.
    """

    millicpus: int = 0
    memory: int = 0
    gpus: int = 0

    @classmethod
    def of(cls, cpus: float = 0, memory: int = 0, gpus: int = 0) -> Self:
        """Make an amount from a number of CPUs, which may be fractional."""
        if not math.isfinite(cpus * 1000):
            raise InvalidArgument(f"cpus must be a number such as 4 or 0.5, not {cpus}")
        return cls(round(cpus * 1000), memory, gpus)

    @classmethod
    def total_of(cls, amounts: Iterable["Resources"]) -> Self:
        return cls(*map(sum, zip(*amounts, strict=True)))

    @property
    def cpus(self) -> float:
        """The number of CPUs: an int if it is whole, so that it prints without a decimal point."""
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

    def at_least_zero(self) -> "Resources":
        """Return this amount with every negative field raised to zero."""
        if self[0] >= 0 and self[1] >= 0 and self[2] >= 0:
            return self
        return _new(Resources, (max(0, self[0]), max(0, self[1]), max(0, self[2])))

    def fits_in(self, free: "Resources") -> bool:
        return self[0] <= free[0] and self[1] <= free[1] and self[2] <= free[2]

    # In this group, `self` is the size of one worker. A worker always asks for some CPU, and a kind
    # that it does not ask for never limits it.

    def count_in(self, free: "Resources") -> int:
        """Return how many workers of this size fit in `free`."""
        count = free[0] // self[0]
        if self[1] and free[1] // self[1] < count:
            count = free[1] // self[1]
        if self[2] and free[2] // self[2] < count:
            count = free[2] // self[2]
        return count if count > 0 else 0

    def count_left(self, limit: "Resources", used: "Resources") -> int:
        """Return how many workers of this size fit in `limit - used`, without building that."""
        cpus, memory, gpus = self
        count = (limit[0] - used[0]) // cpus
        if memory and (other := (limit[1] - used[1]) // memory) < count:
            count = other
        if gpus and (other := (limit[2] - used[2]) // gpus) < count:
            count = other
        return count if count > 0 else 0

    def fractional_count_left(self, limit: "Resources", used: "Resources") -> float:
        """Return how many workers of this size fit in `limit - used`, unrounded, even below 0."""
        cpus, memory, gpus = self
        count = (limit[0] - used[0]) / cpus
        if memory and (other := (limit[1] - used[1]) / memory) < count:
            count = other
        if gpus and (other := (limit[2] - used[2]) / gpus) < count:
            count = other
        return count

    def fits_left(self, count: int, limit: "Resources", used: "Resources") -> bool:
        """Return whether `count` workers of this size fit in `limit - used`."""
        cpus, memory, gpus = self
        return (
            cpus * count <= limit[0] - used[0]
            and (not memory or memory * count <= limit[1] - used[1])
            and (not gpus or gpus * count <= limit[2] - used[2])
        )

    def all_below(self, used: "Resources", limit: PerKind) -> bool:
        """Return whether `used < limit` in every kind that a worker of this size asks for."""
        return (
            (not self[2] or used[2] < limit[2])
            and (not self[1] or used[1] < limit[1])
            and used[0] < limit[0]
        )

    def any_below(self, used: "Resources", limit: PerKind) -> bool:
        """Return whether `used < limit` in some kind that a worker of this size asks for."""
        return bool(
            (self[0] and used[0] < limit[0])
            or (self[1] and used[1] < limit[1])
            or (self[2] and used[2] < limit[2])
        )

    # Fractions of a total

    def dominant_share(self, total: "Resources") -> float:
        """Return the largest fraction of `total` that this amount takes in any one kind."""
        return max(
            self[0] / total[0] if total[0] else 0.0,
            self[1] / total[1] if total[1] else 0.0,
            self[2] / total[2] if total[2] else 0.0,
        )

    def part(self, fractions: PerKind) -> "Resources":
        """Return the given fraction of each kind, rounded down.

        A result just short of a whole CPU, GiB or GPU is rounded up: 33% of 3 CPUs means 1 CPU.
        """
        amounts = []
        for fraction, have, unit in zip(fractions, self, _UNITS, strict=True):
            exact = fraction * have
            whole = math.ceil(exact / unit) * unit
            is_nearly_whole = whole - exact <= min(0.005 * have, 0.05 * unit)
            amounts.append(min(have, whole if is_nearly_whole else math.floor(exact + 1e-3)))
        return Resources(*amounts)

    def part_with_fractional_gpus(self, fractions: PerKind) -> tuple[float, ...]:
        """Return the given fraction of each kind as `part` does, but keep a fraction of a GPU."""
        cpus, memory, gpus = self.part(fractions)
        return cpus, memory, max(round(fractions[2] * self[2], 6), gpus)

    def __str__(self) -> str:
        parts = [counted(self.cpus, "CPU")]
        if self.memory:
            parts.append(format_size(self.memory))
        if self.gpus:
            parts.append(counted(self.gpus, "GPU"))
        return ", ".join(parts)


NOTHING = Resources()
KINDS = range(len(Resources._fields))  # `for kind in KINDS` visits every `amount[kind]`
_UNITS = Resources.of(cpus=1, memory=1 << 30, gpus=1)
