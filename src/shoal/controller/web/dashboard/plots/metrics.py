"""The plots of a job's logged metrics, and those of an array's elements side by side."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from shoal.controller.web.dashboard.plots.shapes import Line, Mark, Plot, points_of
from shoal.records.metrics import Series
from shoal.util.step_function import StepFunction

By = Literal["step", "time"]


class ElementSeries(NamedTuple):
    element: str
    colour: int
    series: Series


def metric_plots(
    every: Sequence[Series], by: By, workers: StepFunction, marks: Sequence[Mark]
) -> list[Plot]:
    """Return a plot of each series, with the job's workers and marks, which are given by time."""
    if by == "time":
        return [_by_time(series, workers, marks) for series in every]
    densest = max(every, key=lambda series: len(series.steps), default=None)
    return [_by_step(s, _step_guide(s, densest or s), workers, marks) for s in every]


def element_plot(name: str, by: By, elements: Sequence[ElementSeries]) -> Plot:
    """Return one metric's plot, with a line for each element.

    Time is counted from each element's first value, so that their lines can be compared.
    """
    lines = []
    for element, colour, series in elements:
        first = min(series.times)
        x = series.steps if by == "step" else [round(time - first, 3) for time in series.times]
        lines.append(_curve(element, x, series, colour))
    broken = [each.element for each in elements if _not_finite(each.series)]
    note = f"Not finite in {', '.join(broken)}." if broken else ""
    return Plot(name, "step" if by == "step" else "elapsed", "number", lines, note=note)


def _by_time(series: Series, workers: StepFunction, marks: Sequence[Mark]) -> Plot:
    times = [*series.times, *(mark.x for mark in marks)]
    lines = [
        _curve("value", series.times, series),
        Line("workers", "workers", *points_of(workers, min(times), max(times))),
    ]
    return Plot(series.name, "time", "number", lines, marks, _note(series))


def _by_step(series: Series, guide: Series, workers: StepFunction, marks: Sequence[Mark]) -> Plot:
    """Place each mark at the last step before it. After a rewind, that is where the job resumed."""
    reached = _steps_over_time(guide)
    placed = [
        Mark(guide.steps[0] if (step := reached.at(mark.x)) is None else step, mark.kind, mark.text)
        for mark in marks
    ]
    # A value's time is that of the controller, and may be just outside its worker's run.
    counts = [(s, n) for s, t in zip(guide.steps, guide.times, strict=True) if (n := workers.at(t))]
    lines = [_curve("value", series.steps, series)]
    if counts:
        span = points_of(StepFunction.of(counts), counts[0][0], guide.steps[-1])
        lines.append(Line("workers", "workers", *span))
    return Plot(series.name, "step", "number", lines, placed, _note(series))


def _step_guide(series: Series, densest: Series) -> Series:
    """Return the series that says best when `series` was at which step.

    A rare one, such as a loss on the test set, may count the same steps as the densest.
    """
    reached = _steps_over_time(densest).at(series.times[-1])
    last = series.steps[-1]
    return densest if reached is not None and abs(reached - last) <= 0.05 * last else series


def _steps_over_time(series: Series) -> StepFunction:
    return StepFunction.of(sorted(zip(series.times, series.steps, strict=True)))


def _curve(label: str, x: Sequence[float], series: Series, colour: int = 0) -> Line:
    values = dict(zip(x, map(float, series.values), strict=True))
    ordered = sorted(values)
    y = [value if math.isfinite(value := values[at]) else None for at in ordered]
    return Line(label, "curve", ordered, y, colour)


def _not_finite(series: Series) -> list[tuple[int, str]]:
    return [(s, v) for s, v in zip(series.steps, series.values, strict=True) if isinstance(v, str)]


def _note(series: Series) -> str:
    if not (found := _not_finite(series)):
        return ""
    step, value = found[0]
    return f"{value} at step {step:,}{', and not finite at later steps too' * (len(found) > 1)}."
