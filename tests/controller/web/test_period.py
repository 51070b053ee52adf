"""Tests of the span of dates that the page of usage covers."""

import time
from datetime import date

import pytest

from shoal.controller.web.dashboard.period import Period, common_periods
from shoal.errors import InvalidArgument

TODAY = date(2024, 3, 6)  # a Wednesday, after a leap day


def span(text):
    return Period(*map(date.fromisoformat, text.split()))


@pytest.mark.parametrize(
    ("first", "last", "expected"),
    [
        ("", "", "2024-02-29 2024-03-06"),
        (" 2024-03-01 ", "", "2024-03-01 2024-03-06"),
        ("", "2024-01-07", "2024-01-01 2024-01-07"),
        ("", "1970-01-02", "1970-01-01 1970-01-02"),
    ],
)
def test_a_date_that_is_left_out_has_a_default(first, last, expected):
    assert Period.parse(first, last, 7, TODAY) == span(expected)


@pytest.mark.parametrize(
    ("first", "last", "message"),
    [
        ("03/01/2024", "", "Write it as 2026-03-01"),
        ("2023-02-29", "", "is not a date"),
        ("0024-03-01", "", "out of range"),
        ("", "9999-12-31", "out of range"),
        ("2024-03-02", "2024-03-01", "Swap them"),
    ],
)
def test_bad_dates_are_refused(first, last, message):
    with pytest.raises(InvalidArgument, match=message):
        Period.parse(first, last, 7, TODAY)


def test_weeks_and_months_follow_the_calendar():
    periods = common_periods(TODAY)
    assert periods["Last week"] == span("2024-02-26 2024-03-03")
    assert periods["Last month"] == span("2024-02-01 2024-02-29")
    for unit in "week", "month":
        assert periods[f"This {unit}"].neighbour(-1) == periods[f"Last {unit}"]
        assert periods[f"Last {unit}"].neighbour(1) == periods[f"This {unit}"]


def test_the_longest_period_has_no_neighbours():
    longest = span("1970-01-01 4999-12-31")
    assert [longest.neighbour(-1), longest.neighbour(1)] == [None, None]


def test_a_day_runs_between_local_midnights_when_the_clocks_change():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        start, end = span("2024-03-31 2024-03-31").unix_times()
    time.tzset()
    assert (time.gmtime(start)[2:4], end - start) == ((30, 23), 23 * 3600)
