"""What the browser is told of a card of plots."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from shoal.util.step_function import StepFunction

Unit = Literal["number", "amount", "bytes", "fraction"]  # all but numbers are drawn from 0
Axis = Literal["time", "elapsed", "step"]
MarkKind = Literal["preempted", "failed"]


class Line(Struct, frozen=True):
    """One line of a plot, with `x` in rising order. None in `y` is a gap.

    A "curve" joins its points, and the other styles hold each value until the next. "workers" has
    an axis of its own. Curves with the same `colour` have the same one in every plot.
    """

    label: str
    style: Literal["curve", "used", "limit", "workers"]
    x: Sequence[float]
    y: Sequence[float | None]
    colour: int = 0


class Mark(Struct, frozen=True):
    """Something that happened at one place on a plot's axis."""

    x: float
    kind: MarkKind
    text: str


class Plot(Struct, frozen=True):
    title: str
    axis: Axis
    unit: Unit
    lines: list[Line]
    marks: Sequence[Mark] = ()
    note: str = ""


class Card(Struct, frozen=True):
    """The plots of one card, with a note such as what is left out.

    `choices` has the options of each select that pages through more than fits in the card.
    """

    plots: list[Plot]
    note: str
    choices: dict[str, list[str]]
    utc_offsets: list[tuple[int, int]]  # of the controller's zone: from when, and the seconds


def points_of(
    function: StepFunction, start: float, end: float
) -> tuple[list[float], list[float | None]]:
    """Return the x and y of a line that shows a step function from `start` to `end`."""
    x = [start]
    for time, value in zip(function.times, function.values, strict=True):
        if start < time < end:
            # A line ends at its last point before a gap, so the value needs one there.
            x += [(x[-1] + 999 * time) / 1000, time] if value is None else [time]
    x.append(end)
    return x, [*map(function.at, x[:-1]), function.at(x[-2])]
