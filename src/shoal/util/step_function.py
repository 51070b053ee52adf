"""A quantity that changes at known times, and holds its value between them."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import pairwise

from msgspec import Struct, field


# Field names are spelt out so that renaming an attribute cannot change what is stored.
class StepFunction(Struct):
    """`values[i]` holds from `times[i]` on. It is unknown where None, and before the first time."""

    times: list[float] = field(name="times", default_factory=list)
    values: list[float | None] = field(name="values", default_factory=list)

    @classmethod
    def of(cls, changes: Iterable[tuple[float, float | None]]) -> "StepFunction":
        function = cls()
        for time, value in changes:
            function.set(time, value)
        return function

    def set(self, time: float, value: float | None) -> None:
        """Give it a value from `time` on, in place of whatever it had from then on."""
        while self.times and self.times[-1] >= time:
            del self.times[-1], self.values[-1]
        if value != (self.values[-1] if self.values else None):
            self.times.append(time)
            self.values.append(value)

    def at(self, time: float) -> float | None:
        index = bisect_right(self.times, time)
        return self.values[index - 1] if index else None

    def mean(self, start: float, end: float) -> float | None:
        """Return its mean over the part of a period in which it is known, if there is any."""
        changes = self.times[bisect_right(self.times, start) : bisect_right(self.times, end)]
        if not changes:
            return self.at(start)
        area = known = 0.0
        for since, until in pairwise([start, *changes, end]):
            if (value := self.at(since)) is not None:
                area, known = area + value * (until - since), known + until - since
        return round(area / known, 6) if known else None

    def averaged(self, edges: Sequence[float]) -> "StepFunction":
        """Return a copy that starts at the first edge, and has its mean between each two edges.

        From the last edge on, it is unchanged.
        """
        rest = bisect_right(self.times, edges[-1])
        return StepFunction.of(
            [
                *((start, self.mean(start, end)) for start, end in pairwise(edges)),
                (edges[-1], self.at(edges[-1])),
                *zip(self.times[rest:], self.values[rest:], strict=True),
            ]
        )
