"""The numbers that a job logs: their records, their limits, and the thinning that bounds them."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from itertools import groupby
from typing import Annotated, Literal, Self

from msgspec import Meta, Struct

MAX_NAMES = 200  # of one job
MAX_NAME_LENGTH = 200
MAX_POINTS = 1000  # of one name
MIN_POINTS = 10  # the fewest that a series can be thinned to
MAX_STEP = 2**53  # a browser's numbers are exact up to here

# JSON has no numbers for these three. Python's `float` and JavaScript's `Number` read the strings.
Value = float | Literal["NaN", "Infinity", "-Infinity"]
Step = Annotated[int, Meta(ge=-MAX_STEP, le=MAX_STEP)]
Age = Annotated[float, Meta(ge=0, le=1e10)]
# A value and its time, by step.
Points = Mapping[int, tuple[float, float]]


class Series(Struct, frozen=True):
    """What a job has logged under one name, in the order of its steps. Times are Unix times."""

    name: str
    steps: list[int]
    times: list[float]
    values: list[Value]

    @classmethod
    def of(cls, name: str, points: Points) -> Self:
        steps = sorted(points)
        times = [points[step][1] for step in steps]
        return cls(name, steps, times, [to_json(points[step][0]) for step in steps])


class Logged(Struct, frozen=True):
    """What one process has logged under one name since its last report, with the latest last.

    Each point is a step, a value, and its age in seconds. If `is_counted`, the script gave no
    steps, and they are the process's own count.
    """

    name: str
    points: Annotated[list[tuple[Step, float, Age]], Meta(min_length=1, max_length=MAX_POINTS + 1)]
    is_counted: bool = False

    def __post_init__(self) -> None:
        if not is_name(self.name):
            raise ValueError(f"{self.name[:40]!r} cannot be a metric's name")


def is_name(text: str) -> bool:
    return 0 < len(text) <= MAX_NAME_LENGTH and text.isprintable()


def to_json(value: float) -> Value:
    if math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def thinned(points: Points, limit: int) -> dict[int, tuple[float, float]]:
    """Return at most `limit` of the points, and all of them if they are no more than that.

    The first and the last stay. So do the lowest, the highest and the first value that is not
    finite in each range of steps. The ranges' width is a power of two, so that thinning again
    merges whole ranges, and early steps keep as many points as late ones.
    """
    if len(points) <= limit:
        return dict(points)
    steps = sorted(points)
    shift = bisect_left(range(64), True, key=lambda n: len({s >> n for s in steps}) <= limit // 4)
    kept = {steps[0], steps[-1]}
    for _, group in groupby(steps, lambda step: step >> shift):
        values = [(points[step][0], step) for step in group]
        finite = [pair for pair in values if math.isfinite(pair[0])]
        if finite:
            kept.update((min(finite)[1], max(finite)[1]))
        if len(finite) < len(values):
            kept.add(next(step for value, step in values if not math.isfinite(value)))
    return {step: points[step] for step in sorted(kept)}
