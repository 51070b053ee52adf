"""The arithmetic of `Resources`, and the parsing and formatting of sizes and durations."""

import pytest

from shoal.errors import InvalidArgument
from shoal.resources import Resources
from shoal.util.units import format_duration, format_size, parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "size", "shown"),
    [
        ("0", 0, "0 B"),
        ("1023b", 1023, "1023 B"),
        ("512MiB", 512 << 20, "512 MiB"),
        ("4G", 4 << 30, "4 GiB"),
        (" 1.5 gb ", 3 << 29, "1.5 GiB"),
        ("2Ti", 2 << 40, "2 TiB"),
    ],
)
def test_sizes(text, size, shown):
    assert parse_size(text) == parse_size(shown) == size
    assert format_size(size) == shown


@pytest.mark.parametrize(
    ("text", "seconds", "shown"),
    [
        ("250ms", 0.25, "0.25s"),
        ("90", 90, "1m30s"),
        ("1h 30min", 5400, "1h30m"),
        ("01:30:00", 5400, "1h30m"),
        ("2-00:00:00", 172_800, "2d"),
    ],
)
def test_durations(text, seconds, shown):
    assert parse_duration(text) == parse_duration(shown) == seconds
    assert format_duration(seconds) == shown


@pytest.mark.parametrize("parse", [parse_size, parse_duration])
@pytest.mark.parametrize("text", ["", "-1m", "m", "4x", "nan", "inf", "1e3m", "1h30", "9" * 999])
def test_nonsense_is_refused(parse, text):
    with pytest.raises(InvalidArgument):
        parse(text)


def test_fractions_of_a_cpu_add_up_exactly():
    assert Resources.of(0.1).times(3).minus(Resources.of(0.3)) == Resources()


def test_the_scarcest_resource_decides_what_fits():
    free = Resources.of(8, 100, 2)
    assert Resources.of(1, 30).count_in(free) == 3
    assert Resources.of(1, 0, 1).count_in(free) == 2
    assert Resources.of(1).count_in(Resources.of(-1)) == 0
    assert free.fits_in(free)
    assert not Resources.of(1, 101).fits_in(free)


def test_counting_what_is_left_ignores_kinds_that_a_worker_does_not_ask_for():
    size, limit, used = Resources.of(1, 40), Resources.of(8, 120, 1), Resources.of(1, 20, 2)
    assert size.count_left(limit, used) == size.count_in(limit.minus(used)) == 2
    assert size.fractional_count_left(limit, used) == 2.5
    assert size.fits_left(2, limit, used)
    assert not size.fits_left(3, limit, used)
    assert size.all_below(used, limit)
    with_gpu = Resources.of(1, 40, 1)
    assert with_gpu.count_left(limit, used) == 0
    assert not with_gpu.all_below(used, limit)
    assert with_gpu.any_below(used, limit)
    assert not size.any_below(used, Resources.of(1, 20, 3))


def test_totals_and_negative_amounts():
    assert Resources.total_of([]) == Resources()
    assert Resources.total_of([Resources(1, 2, 3), Resources(4, -5, 6)]) == (5, -3, 9)
    assert Resources(5, -3, 9).at_least_zero() == (5, 0, 9)


def test_fractions_of_a_total():
    total = Resources.of(3, 0, 2)
    assert total.part([0.33] * 3) == Resources.of(1)
    assert total.part_with_fractional_gpus([0.33] * 3) == (1000, 0, 0.66)
    assert Resources.of(1, 7, 1).dominant_share(total) == 0.5
