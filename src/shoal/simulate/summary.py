"""Replay results as tables and sentences, for the terminal and the HTML report."""

from collections.abc import Sequence

from shoal.display.descriptions import hours, percent
from shoal.simulate.outcome import Figures, Outcome
from shoal.util.units import counted, format_duration


def side_by_side(outcomes: Sequence[Outcome]) -> list[list[str]]:
    """Return a table with a row for each statistic: its name, then its value in each replay."""
    columns = [_described(each, each.utilization_of) for each in outcomes]
    return [[name, *(column.get(name, "") for column in columns)] for name in columns[0]]


def by_queue(outcome: Outcome) -> tuple[list[str], list[list[str]]]:
    """Return the header and the rows of a table with each queue's statistics."""
    rows = {name: _described(each, outcome.utilization_of) for name, each in outcome.queues.items()}
    header = list(_described(outcome, outcome.utilization_of))
    return ["queue", *header], [[name, *row.values()] for name, row in rows.items()]


def left_out(outcomes: Sequence[Outcome]) -> list[str]:
    """Return a line for each reason that trace rows were skipped or jobs did not complete."""
    lines = [
        f"{counted(each.count, 'row')} skipped, as on line {each.first_line}: {each.reason}"
        for each in outcomes[0].skipped_rows
    ]
    for outcome in outcomes:
        under = f" under {outcome.name}" if len(outcomes) > 1 else ""
        lines += [
            f"{counted(each.count, 'job')} not completed{under}, as on line {each.first_line}: "
            f"{each.reason}"
            for each in outcome.not_completed
        ]
    return lines


def assumed(outcomes: Sequence[Outcome]) -> list[str]:
    """Return the replays' assumptions: first the shared ones, then those of only one replay."""
    shared = [line for line in outcomes[0].assumptions if line in outcomes[-1].assumptions]
    return shared + [
        f"Under {outcome.name}: {line}"
        for outcome in outcomes
        for line in outcome.assumptions
        if line not in shared
    ]


def _described(figures: Figures, resource: str) -> dict[str, str]:
    lost = figures.lost_gpu_hours if resource == "gpus" else figures.lost_cpu_hours
    unit = resource[:3].upper()

    def time(seconds: float) -> str:
        return format_duration(seconds) if figures.completed else "-"

    return {
        "jobs": f"{figures.jobs:,}",
        "completed": f"{figures.completed:,}",
        "mean wait": time(figures.mean_wait_s),
        "95% wait": time(figures.p95_wait_s),
        "mean completion": time(figures.mean_completion_s),
        f"{unit} use": percent(figures.utilization),
        "preemptions": f"{figures.preemptions:,}",
        f"lost {unit} hours": hours(lost),
    }
