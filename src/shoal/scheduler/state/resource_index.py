"""An index by amount of resources, which finds the entries that fit without scanning them all."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import Generic, TypeVar

from shoal.resources import Resources

T = TypeVar("T")


class ResourceIndex(Generic[T]):
    """A map from amounts of resources to items, such as nodes by their free resources.

    Amounts are sorted by GPUs, then CPUs, then memory, so work without GPUs tries GPU nodes last.
    """

    def __init__(self) -> None:
        self._keys: list[tuple[int, int, int, Resources]] = []
        self.items: dict[Resources, dict[T, None]] = {}

    def add(self, amount: Resources, item: T) -> None:
        if (bucket := self.items.get(amount)) is None:
            bucket = self.items[amount] = {}
            insort(self._keys, (amount[2], amount[0], amount[1], amount))
        bucket[item] = None

    def remove(self, amount: Resources, item: T) -> None:
        bucket = self.items[amount]
        del bucket[item]
        if not bucket:
            del self.items[amount]
            del self._keys[bisect_left(self._keys, (amount[2], amount[0], amount[1]))]

    def covering(self, need: Resources) -> Iterator[Resources]:
        """Yield the indexed amounts in which `need` fits, tightest first."""
        keys, (cpus, memory, gpus) = self._keys, need
        at = bisect_left(keys, (gpus, cpus, memory))
        while at < len(keys):
            key = keys[at]
            if key[1] < cpus:
                at = bisect_left(keys, (key[0], cpus, memory), at)
            elif key[2] < memory:
                at = bisect_left(keys, (key[0], key[1], memory), at)
            else:
                yield key[3]
                at += 1

    def covers(self, need: Resources) -> bool:
        """Return whether `need` fits in any indexed amount."""
        return next(self.covering(need), None) is not None

    def within(self, available: Resources) -> Iterator[Resources]:
        """Yield the indexed amounts that fit in `available`."""
        keys, at = self._keys, 0
        while at < len(keys) and keys[at][0] <= available[2]:
            gpus, cpus, memory, amount = keys[at]
            if cpus > available[0]:
                at = bisect_left(keys, (gpus + 1,), at)
            elif memory > available[1]:
                at = bisect_left(keys, (gpus, cpus + 1), at)
            else:
                yield amount
                at += 1

    def least(self) -> list[Resources]:
        """Return the minimal amounts: those in which no other indexed amount fits."""
        keys, at = self._keys, 0
        found: list[Resources] = []
        while at < len(keys):
            gpus, cpus, _, amount = keys[at]
            if not any(other.fits_in(amount) for other in found):
                found.append(amount)
            at = bisect_left(keys, (gpus, cpus + 1), at)
        return found

    def descending(self) -> Iterator[T]:
        """Yield the items, those with the largest amounts first."""
        for key in reversed(self._keys):
            yield from self.items[key[3]]
