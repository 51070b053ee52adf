"""The HTML report of `shoal simulate`, with plots of utilization and waits by queue."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import count
from typing import NamedTuple

from shoal.display.pages import STATIC, render
from shoal.simulate import summary
from shoal.simulate.journal import JobHistory, Journal
from shoal.simulate.outcome import Outcome, percentile, period, waits_of
from shoal.util.units import format_duration

_STEPS = 240
_COLOURS = ["#2b8cb0", "#e08a1e", "#3f9e63", "#c9504d", "#8a6bbe", "#a0714f", "#d170b0", "#8793a0"]
_OTHERS = "other queues"
_WAIT_TICKS = [0, 10, 60, 600, 3600, 6 * 3600, 86400, 7 * 86400, 30 * 86400, 365 * 86400]


class Plot(NamedTuple):
    """One SVG plot of the report. Coordinates are percents of the plot's width and height."""

    title: str
    is_filled: bool
    series: list[tuple[str, str, str]]  # a name, a colour and the points
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def report(trace: str, runs: Sequence[tuple[Outcome, Journal]]) -> bytes:
    """Render one or more replays of the trace named `trace` as a self-contained HTML page.

    Plots of one kind share their axes and colours, so that the replays can be compared.
    """
    outcomes = [outcome for outcome, _ in runs]
    busiest = sorted(
        (
            (figures.utilization, queue)
            for each in outcomes
            for queue, figures in each.queues.items()
        ),
        reverse=True,
    )
    named = sorted(list(dict.fromkeys(queue for _, queue in busiest))[: len(_COLOURS) - 1])
    colours = dict(zip(named, _COLOURS, strict=False)) | {_OTHERS: _COLOURS[-1]}
    span = max(outcome.span_s for outcome in outcomes) or 1.0
    longest = max(1.0, *(outcome.max_wait_s for outcome in outcomes))
    return render(
        "report.html",
        trace=trace,
        style=(STATIC / "style.css").read_text(encoding="utf-8"),
        outcomes=outcomes,
        figures=summary.side_by_side(outcomes),
        queues=[summary.by_queue(outcome) for outcome in outcomes],
        plots=[
            [
                _utilization_plot(outcome, journal, span, colours),
                _wait_plot(journal, longest, colours),
            ]
            for outcome, journal in runs
        ],
        left_out=summary.left_out(outcomes),
        assumed=summary.assumed(outcomes),
    )


def _utilization_plot(
    outcome: Outcome, journal: Journal, span: float, colours: dict[str, str]
) -> Plot:
    resource = 2 if outcome.utilization_of == "gpus" else 0
    origin, width = period(journal)[0], span / _STEPS
    shares: dict[str, list[float]] = defaultdict(lambda: [0.0] * _STEPS)
    for charge in journal.charges:
        start, end = (charge.start - origin) / width, (charge.end - origin) / width
        share = charge.held[resource] / journal.capacity[resource]
        steps = shares[charge.queue if charge.queue in colours else _OTHERS]
        for step in range(math.floor(start), min(_STEPS, math.ceil(end))):
            steps[step] += share * (min(end, step + 1) - max(start, step))
    series, floor = [], [0.0] * _STEPS
    for queue in filter(shares.__contains__, colours):
        top = [below + share for below, share in zip(floor, shares[queue], strict=True)]
        series.append((queue, colours[queue], _points([*_stairs(top), *_stairs(floor)[::-1]])))
        floor = top
    ticks = [(100 * at / span, format_duration(at)) for at in _tick_times(span)]
    title = f"{outcome.utilization_of[:3].upper()}s in use, since the first submission"
    return Plot(title, True, series, ticks, _percent_ticks())


def _wait_plot(journal: Journal, longest: float, colours: dict[str, str]) -> Plot:
    def across(seconds: float) -> float:
        return math.log1p(seconds) / math.log1p(longest)

    histories: dict[str, list[JobHistory]] = defaultdict(list)
    for history in journal.histories.values():
        histories[history.queue if history.queue in colours else _OTHERS].append(history)
    series = []
    for queue in colours:
        if waits := waits_of(histories[queue]):
            shares = (step / _STEPS for step in range(_STEPS + 1))
            curve = [(across(percentile(waits, share)), share) for share in shares]
            series.append((queue, colours[queue], _points([*curve, (1, 1)])))
    ticks = [(100 * across(t), format_duration(t)) for t in _WAIT_TICKS if t <= longest]
    return Plot("Jobs that waited at most this long", False, series, ticks, _percent_ticks())


def _tick_times(span: float) -> range:
    unit = next(unit for unit in (86400, 3600, 60, 1) if 2 * unit <= span or unit == 1)
    lengths = (unit * digit * 10**power for power in count() for digit in (1, 2, 5))
    return range(0, int(span) + 1, next(length for length in lengths if span < 6 * length))


def _stairs(heights: Sequence[float]) -> list[tuple[float, float]]:
    return [((at + side) / _STEPS, y) for at, y in enumerate(heights) for side in (0, 1)]


def _points(points: Iterable[tuple[float, float]]) -> str:
    return " ".join(f"{100 * x:.2f},{100 - 100 * y:.1f}" for x, y in points)


def _percent_ticks() -> list[tuple[float, str]]:
    return [(100 - share, f"{share}%") for share in range(0, 101, 25)]
