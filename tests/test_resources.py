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
    room = Resources.of(8, 100, 2)
    assert Resources.of(1, 30).count_in(room) == 3
    assert Resources.of(1, 0, 1).count_in(room) == 2
    assert Resources.of(1).count_in(Resources.of(-1)) == 0
    assert room.fits_in(room)
    assert not Resources.of(1, 101).fits_in(room)
