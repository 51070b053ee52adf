"""The retry policies: their delays, their jitter, and the settings that they refuse."""

import math
import random
import time

import pytest

from shoal.backoff import ExponentialBackoff, FixedBackoff
from shoal.errors import InvalidArgument


def delays(backoff, count):
    return [backoff.next_delay() for _ in range(count)]


def test_defaults():
    backoff = ExponentialBackoff()
    settings = backoff.initial, backoff.maximum, backoff.multiplier, backoff.jitter
    assert settings == (0.5, 60.0, 1.5, 0.5)


def test_delays_grow_to_the_maximum_and_reset():
    backoff = ExponentialBackoff(maximum=5, multiplier=2, jitter=0)
    assert delays(backoff, 6) == [0.5, 1, 2, 4, 5, 5]
    backoff.reset()
    assert delays(backoff, 2) == [0.5, 1]


def test_jitter_spreads_delays_on_both_sides():
    drawn = delays(ExponentialBackoff(1, 5, multiplier=1, jitter=0.5, rng=random.Random(0)), 100)
    assert 0.5 <= min(drawn) < 0.6
    assert 1.4 < max(drawn) <= 1.5


def test_the_cap_is_on_the_interval_so_delays_still_spread():
    assert 2 < max(delays(ExponentialBackoff(2, 2, rng=random.Random(0)), 100)) <= 3


def test_a_seed_repeats_and_the_default_does_not():
    seeded = [delays(ExponentialBackoff(rng=random.Random(7)), 5) for _ in range(2)]
    assert seeded[0] == seeded[1]
    assert delays(ExponentialBackoff(), 5) != delays(ExponentialBackoff(), 5)


def test_fixed():
    backoff = FixedBackoff(1)
    assert delays(backoff, 2) == [1, 1]
    backoff.reset()
    assert backoff.next_delay() == 1


def test_sleep_lasts_the_delay():
    backoff = FixedBackoff(0.01)
    started = time.monotonic()
    backoff.sleep()
    assert time.monotonic() - started >= backoff.next_delay() == 0.01


def test_sleep_moves_on_to_the_next_delay():
    backoff = ExponentialBackoff(0.001, multiplier=2, jitter=0)
    backoff.sleep()
    assert backoff.next_delay() == 0.002


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("initial", 0),
        ("initial", -1),
        ("maximum", 0.4),
        ("multiplier", 0.99),
        ("jitter", -0.1),
        ("jitter", 1),
        ("rng", 7),
        *[
            (setting, value)
            for setting in ("initial", "maximum", "multiplier", "jitter")
            for value in (math.nan, math.inf, "1", None, True)
        ],
    ],
)
def test_bad_settings_are_refused_at_construction(setting, value):
    with pytest.raises(InvalidArgument, match=f"^{setting}"):
        ExponentialBackoff(**{setting: value})


@pytest.mark.parametrize("interval", [-1, math.nan, math.inf, "1"])
def test_bad_intervals_are_refused_at_construction(interval):
    with pytest.raises(InvalidArgument, match=r"^interval"):
        FixedBackoff(interval)
