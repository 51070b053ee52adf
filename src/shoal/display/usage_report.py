"""The report of CPU and GPU hours: its totals, and its form as CSV."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal

from shoal.display.escaping import spreadsheet_text
from shoal.protocol.api import Usage

Grouping = Literal["user", "queue"]


def total(usage: Sequence[Usage], user: str = "", queue: str = "") -> Usage:
    cpu_hours = sum(row.cpu_hours for row in usage)
    return Usage(user, queue, cpu_hours, sum(row.gpu_hours for row in usage))


def grouped(usage: Iterable[Usage], by: Grouping | None) -> list[Usage]:
    """Return a total for each user or each queue, heaviest first, in which the other name is "".

    Without `by`, each pair of a user and a queue keeps its own row.
    """
    groups: dict[tuple[str, str], list[Usage]] = defaultdict(list)
    for row in usage:
        groups["" if by == "queue" else row.user, "" if by == "user" else row.queue].append(row)
    totals = [total(rows, *names) for names, rows in sorted(groups.items())]
    return sorted(totals, key=lambda row: (-row.gpu_hours, -row.cpu_hours))


def name_columns(by: Grouping | None) -> list[str]:
    return [by] if by else ["user", "queue"]


def as_csv(usage: Iterable[Usage], by: Grouping | None) -> bytes:
    """Return the report as UTF-8. It has no row of totals, so that its columns can be summed."""
    columns, text = name_columns(by), io.StringIO()
    text.write(",".join([*columns, "cpu_hours", "gpu_hours"]) + "\n")
    # Some spreadsheets also split at a semicolon that is not in quotes.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    for row in grouped(usage, by):
        names = [spreadsheet_text(getattr(row, column)) for column in columns]
        writer.writerow([*names, round(row.cpu_hours, 6), round(row.gpu_hours, 6)])
    return text.getvalue().encode()
