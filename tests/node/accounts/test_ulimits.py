"""Reading an account's limits from limits.conf."""

import pwd
import resource

import pytest

from shoal.node.accounts.ulimits import limits_of

ANA = pwd.struct_passwd(("ana", "x", 1500, 1600, "", "/home/ana", "/bin/sh"))


def read(directory, text, later=""):
    (directory / "limits.conf").write_text(text)
    (directory / "limits.d").mkdir()
    (directory / "limits.d/site.conf").write_text(later)
    return limits_of(ANA, [1600, 1700], directory)


@pytest.mark.parametrize(
    "domain", ["ana", "*", ":1500", "1000:", "1000:1500", "@:1700", "@1600:1650"]
)
def test_a_domain_that_names_the_account(tmp_path, domain):
    assert read(tmp_path, f"{domain}\t-\tnproc\t9 # why\r\n") == {resource.RLIMIT_NPROC: (9, 9)}


@pytest.mark.parametrize("domain", ["bo", "#ana", "%ana", "1501:", "@no-such", "@1700:", "a:b"])
def test_a_domain_that_does_not(tmp_path, domain):
    assert read(tmp_path, f"{domain} - nproc 9") == {}


def test_the_closest_domain_wins_and_then_the_last_line(tmp_path):
    first = "ana soft nproc 1\nana soft nproc 2\n@:1700 - nproc 5\n"
    assert read(tmp_path, first, later="* - nproc 9") == {resource.RLIMIT_NPROC: (2, 5)}


def test_units_and_lines_that_mean_nothing(tmp_path):
    text = "* - stack 2\n* - cpu 1\n* - memlock unlimited\n* - nproc many\n* - maxlogins 1\n* -\n"
    assert read(tmp_path, text) == {
        resource.RLIMIT_STACK: (2048, 2048),
        resource.RLIMIT_CPU: (60, 60),
        resource.RLIMIT_MEMLOCK: (resource.RLIM_INFINITY,) * 2,
    }


def test_a_soft_limit_is_cut_to_the_hard_one(tmp_path):
    assert read(tmp_path, "* soft nofile 90\n* hard nofile 80")[resource.RLIMIT_NOFILE] == (80, 80)
