"""Slurm's ways of writing job ids, host lists, times and sizes."""

import random
from datetime import datetime

import pytest

from shoal.compat.slurm.listing import text
from shoal.compat.slurm.listing.moments import parse_moment
from shoal.compat.slurm.syntax import hostlists, ids
from shoal.errors import InvalidArgument


@pytest.mark.parametrize("job", ["1", "12_0", "12_1008", "12_1009", "3000000_999999999"])
def test_a_number_leads_back_to_its_job(job):
    assert ids.job_id(str(ids.numeric_id(job))) == job


def test_the_numbers_of_elements_make_different_ports_and_fit_a_seed():
    numbers = [
        ids.numeric_id(f"{array}_{i}") for array in range(99_990, 99_999) for i in range(1001)
    ]
    assert len({number % 10_000 for number in numbers}) == len(numbers)
    assert max(numbers) < 2**31


def test_a_list_of_ids_names_jobs_elements_and_steps():
    assert ids.references("12,13_[1-2,7%2],14_03.0,15.batch,") == [
        *[(job, None) for job in ("12", "13_1", "13_2", "13_7")],
        ("14_3", "0"),
        ("15", "batch"),
    ]


@pytest.mark.parametrize("word", ["", "0", "x", "12_", "12_[3-1]", "1,2", "12.0", "1" * 30, "٣"])
def test_what_is_not_one_job_is_refused(word):
    with pytest.raises(InvalidArgument, match="Invalid job id"):
        ids.job_id(word)


@pytest.mark.parametrize(
    ("folded", "hosts"),
    [
        ("gpu[01-03,07],cpu5", "gpu01 gpu02 gpu03 gpu07 cpu5"),
        ("n[9-11]", "n9 n10 n11"),
        ("n[099-100]", "n099 n100"),
        ("n[2,1]", "n2 n1"),
        ("n[1,02]", "n1 n02"),
        ("head,login", "head login"),
        ("10.0.0.1,10.0.0.2", "10.0.0.1 10.0.0.2"),
    ],
)
def test_host_lists_fold_and_expand(folded, hosts):
    assert hostlists.fold(hosts.split()) == folded
    assert hostlists.expand(folded) == hosts.split()


def test_two_ranges_in_a_name_multiply():
    assert hostlists.expand("r[1-2]n[1,3]-ib") == ["r1n1-ib", "r1n3-ib", "r2n1-ib", "r2n3-ib"]


def test_folding_loses_no_host_and_keeps_their_order():
    rng = random.Random(0)
    for _ in range(300):
        numbers = [str(rng.randint(7, 12)).zfill(rng.randint(1, 3)) for _ in range(8)]
        hosts = [rng.choice(["a", "a", "b-"]) + number for number in numbers]
        assert hostlists.expand(hostlists.fold(hosts)) == hosts


@pytest.mark.parametrize("bad", ["n[1-2", "n]", "n[a]", "n[3-1]", "n[0-9999999999]", "[0-999]" * 3])
def test_a_wrong_or_huge_host_list_is_refused(bad):
    with pytest.raises(InvalidArgument, match="Invalid hostlist"):
        hostlists.expand(bad)


@pytest.mark.parametrize(
    ("seconds", "short", "long"),
    [(59, "0:59", "00:00:59"), (3600, "1:00:00", "01:00:00"), (90061, "1-01:01:01", "1-01:01:01")],
)
def test_durations(seconds, short, long):
    assert (text.short_duration(seconds), text.duration(seconds)) == (short, long)


def test_sizes_take_the_largest_exact_unit_unless_one_is_given():
    assert [text.size(mib << 20) for mib in (0, 1000, 1536, 4096)] == ["0", "1000M", "1536M", "4G"]
    assert text.size(1536 << 20, "G") == "1.50G"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("2026-01-02", "2026-01-02T00:00"),
        ("2026-01-02T03:04:05", "2026-01-02T03:04:05"),
        ("01/02/25-03:04", "2025-01-02T03:04"),
        ("0102", "2026-01-02T00:00"),
        ("010225", "2025-01-02T00:00"),
        ("9:30", "2026-02-10T09:30"),
        ("1:30PM", "2026-02-09T13:30"),
        ("today", "2026-02-10T00:00"),
        ("now-2days", "2026-02-08T11:00"),
        ("now-90", "2026-02-10T10:58:30"),
    ],
)
def test_the_times_of_sacct(typed, meant):
    now = datetime(2026, 2, 10, 11)
    assert parse_moment(typed, now) == datetime.fromisoformat(meant).timestamp()
