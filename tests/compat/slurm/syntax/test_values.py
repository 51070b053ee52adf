"""The values of Slurm's options: times, sizes, GPUs, arrays and dependencies."""

from datetime import datetime

import pytest

from shoal.compat.slurm.messages import UsageError
from shoal.compat.slurm.submit.dependencies import parse_dependency, without_forgotten
from shoal.compat.slurm.syntax import values
from shoal.compat.slurm.syntax.ids import numeric_id
from shoal.compat.slurm.syntax.values import MIB


@pytest.mark.parametrize(
    ("parse", "cases", "refused"),
    [
        (
            values.parse_time,
            {"90": 5400, "20:00": 1200, "0:01": 60, "1:00:01": 3660, "960:00:00": 3456000}
            | {"2-0": 172800, "1-12:30": 131400, "1-0:0:61": 86520}
            | dict.fromkeys(["0", "0:00:00", "-1", "unlimited", "INFINITE"]),
            ["1h", "", "1.5", "1:2:3:4", "1-", "1:2-3", "\u0661", "9" * 5000],
        ),
        (
            values.parse_memory,
            {"40": 40 * MIB, "16gb": 16 << 30, "1T": 1 << 40, "1025K": 2 * MIB, "0GB": 0},
            ["1.5G", "4GiB", "G", "-1", "", "4 G"],
        ),
        (
            values.parse_nodes,
            {"2": (2, 2), "2-4": (2, 4), "0-2": (1, 2)},
            ["4-2", "0", "2-", "-1", "two"],
        ),
        (
            values.parse_array,
            {"[1-4]": "1-4", "[1-4]%2": "1-4%2", "0-15:4%0": "0-15:4"},
            ["4-1", "1-$N", "", "[1-4", "0-999999999"],
        ),
        (
            values.parse_signal_option,
            {"USR2@90": (12, 90, False), "B:SIGUSR1": (10, 60, True), "R:10@0": (10, 0, False)},
            ["USR3", "USR1@", "USR1@70000", "X:USR1"],
        ),
        (
            values.parse_gpus,
            {"2": (2, ()), "a100:2": (2, ("a100",)), "a:1,b:2": (3, ("a", "b"))},
            ["", "-1", "1.5"],
        ),
        (
            values.parse_gres,
            {
                "gpu": ((1, ()), []),
                "gpu:v100": ((1, ("v100",)), []),
                "gpu:3090:2": ((2, ("3090",)), []),
                "gpu:1g.10gb:1": ((1, ("1g.10gb",)), []),
                "gres/gpu:4,nvme:10,gpumem:20g": ((4, ()), ["nvme:10", "gpumem:20g"]),
                "none": ((0, ()), []),
            },
            ["gpu=2", "gpus:2", "GPU:2", "gpu:", "gpu:$N", "gpu:a:b", "2", "mps:50", "gpu:1.5"],
        ),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_value_is_read_or_refused(parse, cases, refused):
    assert {text: parse(text) for text in cases} == cases
    for text in refused:
        with pytest.raises(UsageError):
            print(text, parse(text))


@pytest.mark.parametrize(
    ("text", "moment"),
    [
        ("now", "2030-01-10T12:00"),
        ("now+90", "2030-01-10T12:01:30"),
        ("now+1hour", "2030-01-10T13:00"),
        ("16:00", "2030-01-10T16:00"),
        ("4:30PM", "2030-01-10T16:30"),
        ("08:00:05", "2030-01-11T08:00:05"),
        ("midnight", "2030-01-11T00:00"),
        ("teatime", "2030-01-10T16:00"),
        ("tomorrow", "2030-01-11T00:00"),
        ("2030-02-03T04:05", "2030-02-03T04:05"),
        ("02/03/30", "2030-02-03T00:00"),
    ],
)
def test_a_begin_time(text, moment):
    now = datetime(2030, 1, 10, 12)
    assert values.parse_begin(text, now) == datetime.fromisoformat(moment).timestamp()


@pytest.mark.parametrize("text", ["", "soon", "now+1year", "25:00", "2030-13-01"])
def test_a_wrong_begin_time(text):
    with pytest.raises(UsageError, match="not a time"):
        values.parse_begin(text)


def asked(fields):
    return {name: value for name, value in fields.items() if value}


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("", {}),
        ("7", {"after_any": ("7",)}),
        ("afterok:1:2_3,afternotok:4", {"after": ("1", "2_3"), "after_failure": ("4",)}),
        ("afterok:1,2", {"after": ("1", "2")}),
        (f"aftercorr:5,afterok:{numeric_id('6_1')}", {"after_element": ("5",), "after": ("6_1",)}),
        (
            "after:1+2?singleton",
            {"after_start": ("1+120",), "after_namesakes": True, "needs_one_dependency": True},
        ),
    ],
)
def test_a_dependency(text, fields):
    assert asked(parse_dependency(text)) == fields


@pytest.mark.parametrize(
    "text", ["afterok:", "afterok", "afterok:1,2?3", "before:1", "afterok:Submitted", "afterok:1+2"]
)
def test_a_wrong_dependency(text):
    with pytest.raises(UsageError, match="Job dependency problem"):
        parse_dependency(text)


def test_a_dependency_on_a_forgotten_job_is_met():
    def left(text):
        return asked(without_forgotten(parse_dependency(text), lambda job: job == "1"))

    assert left("afterany:1:2,after:3+1,afterok:4") == {"after_any": ("1",)}
    assert left("afterany:2?afterok:1") == {}
