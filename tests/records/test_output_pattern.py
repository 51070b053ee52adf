"""The fields of `--output`, and the patterns that are refused."""

import pytest

from shoal.errors import InvalidArgument
from shoal.records.jobs import JobSpec
from shoal.records.output_pattern import expand


@pytest.mark.parametrize(
    ("pattern", "name", "path"),
    [
        ("{job}/{name}-{index:03d}.{worker}", "a b", "7_4/a b-004.2"),
        ("{{job}}{name}", "{job}", "{job}{job}"),
        ("{name}/log", "..", "_/log"),
        (".{name}/log", ".", "._/log"),
        ("{name}", "/etc/x\0", "_etc_x_"),
    ],
)
def test_fields_are_filled_and_add_no_folder(pattern, name, path):
    assert expand(pattern, job="7_4", name=name, index="4", worker="2") == path


@pytest.mark.parametrize(
    "pattern",
    ["{jobs}", "{}", "{0}", "{job", "job}", "{name.upper}", "{job:99999999}", "", "logs/", "a\0"],
)
def test_a_bad_pattern_is_refused(pattern):
    with pytest.raises(InvalidArgument, match="--output"):
        JobSpec(command=("true",), output=pattern)
