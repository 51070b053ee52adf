"""`shoal usage` and `shoal export`: reports on past jobs."""

import codecs
import math
import sys
import time
from datetime import datetime

import click

from shoal.cli.common import JSON, connect, print_json
from shoal.cli.parsing import command, flag, switch
from shoal.cli.tables import print_table
from shoal.display.descriptions import hours
from shoal.display.usage_report import Grouping, as_csv, grouped, name_columns, total
from shoal.errors import InvalidArgument
from shoal.protocol.api import Usage
from shoal.util.units import parse_age

_SINCE = flag("--since", "WHEN", "A date as 2026-03-01, or an age as 30d.")
_UNTIL = flag("--until", "WHEN", "Likewise. A date means its start.")


@command()
@_SINCE
@_UNTIL
@flag("--by", "user|queue", "Show a total for each.", type=click.Choice(["user", "queue"]))
@switch("--csv", "Print CSV, for a spreadsheet.")
@JSON
def usage(
    since: str | None, until: str | None, by: Grouping | None, csv: bool, as_json: bool
) -> None:
    """Show CPU and GPU hours by user and queue."""
    if csv and as_json:
        raise InvalidArgument("--csv and --json are two forms of output. Give only one.")
    found = connect().usage(*_parse_period(since, until))
    if csv:
        sys.stdout.buffer.write(as_csv(found, by))
    elif as_json:
        print_json(grouped(found, by))
    else:
        _print_usage(grouped(found, by), name_columns(by))


@command()
@_SINCE
@_UNTIL
def export(since: str | None, until: str | None) -> None:
    """Print the finished jobs as CSV, for `shoal simulate` or a spreadsheet."""
    from shoal.simulate.traces.own import write_history

    start, end = _parse_period(since, until)
    client = connect()
    jobs = (
        job
        for listed in client.jobs(history=None)
        for job in (client.elements(listed.id) if listed.array else [listed])
    )
    finished = (job for job in jobs if job.state.is_final)
    start, end = start or 0, math.inf if end is None else end
    # A trace is UTF-8 in any locale, since that is how `shoal simulate` reads it.
    output = codecs.getwriter("utf-8")(sys.stdout.buffer, "backslashreplace")
    write_history((job for job in finished if start <= job.submitted_at < end), output)


def _print_usage(usage: list[Usage], columns: list[str]) -> None:
    if len(usage) > 1:
        usage = [*usage, total(usage, **{columns[0]: "(total)"})]
    rows = [
        [*(getattr(row, column) for column in columns), hours(row.cpu_hours), hours(row.gpu_hours)]
        for row in usage
    ]
    print_table([*columns, "cpu-hours", "gpu-hours"], rows)


def _parse_period(since: str | None, until: str | None) -> tuple[float | None, float | None]:
    start, end = _parse_time("--since", since), _parse_time("--until", until)
    if start is not None and end is not None and start >= end:
        raise InvalidArgument(f"--since {since} is not before --until {until}. Swap them.")
    return start, end


def _parse_time(name: str, text: str | None) -> float | None:
    """Return the Unix time for the flag `name`, whose `text` is a date or an age such as 30d."""
    if text is None:
        return None
    try:
        if text.strip()[-1:].isalpha() and "-" not in text:
            return max(0.0, time.time() - parse_age(text))
        return max(0.0, datetime.fromisoformat(text.strip()).timestamp())
    except (ValueError, OverflowError):
        raise InvalidArgument(
            f"{name} takes a date such as 2026-03-01, or an age such as 30d, not {text!r}."
        ) from None
