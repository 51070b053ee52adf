"""The `shoal` command with odd pipes, in an ASCII locale, and under a low `ulimit`."""

import fcntl
import os
import resource
import subprocess
import termios
from pathlib import Path

import pytest
from support.cli import shoal_running, wait_until
from support.cluster import cluster_up

ASCII = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with cluster_up(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


def test_a_name_that_the_locale_lacks_is_escaped_or_exported_whole(cluster):
    cluster.wait(job := cluster.submit("true", name="größe"))
    for command in (["jobs"], ["status", job]):
        assert r"gr\xf6\xdfe" in cluster.ok(*command, env=ASCII)
    assert "größe".encode() in cluster.ok("export", env=ASCII, text=False)


def test_logs_says_that_a_log_is_gone(cluster):
    cluster.wait(job := cluster.submit("echo soon-deleted"))
    for path in (cluster.home / "nodes").rglob("*"):
        if path.is_file() and path.read_bytes() == b"soon-deleted\n":
            path.unlink()
    assert "output of worker 0 is missing" in cluster.shoal("logs", job).stderr


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_full_non_blocking_pipe_loses_nothing(tmp_path, unbuffered):
    ours, theirs = os.pipe()
    os.set_blocking(theirs, False)
    options = {"cwd": tmp_path, "env": {"PYTHONUNBUFFERED": unbuffered}, "stdout": theirs}
    with open(ours, "rb") as pipe, shoal_running("--", "seq", 200_000, **options) as run:
        os.close(theirs)
        wait_until(lambda: any(fcntl.ioctl(ours, termios.FIONREAD, bytes(4))))
        assert pipe.read() == subprocess.check_output(["seq", "200000"])
        assert (run.wait().code, run.stderr) == (0, "")


def test_a_full_disk_under_stdout_is_one_line(tmp_path):
    with (
        Path("/dev/full").open("wb") as full,
        shoal_running("--", "echo", "hi", cwd=tmp_path, stdout=full) as run,
    ):
        assert (run.wait().code, len(run.stderr.splitlines())) == (1, 1), run
    assert "cannot write to stdout" in run.stderr


@pytest.mark.parametrize(
    ("limit", "value", "remedy"),
    [
        (resource.RLIMIT_NOFILE, 12, "ulimit -n"),
        (resource.RLIMIT_FSIZE, 4096, "ulimit -f"),
        (resource.RLIMIT_FSIZE, 100 << 10, "ulimit -f"),
        (resource.RLIMIT_FSIZE, 4 << 20, "ulimit -f"),
    ],
    ids=["open files", "new database", "growing database", "log"],
)
def test_a_limit_that_is_too_low_is_named(tmp_path, limit, value, remedy):
    options = {"preexec_fn": lambda: resource.setrlimit(limit, (value, value))}
    command = "-n", 2, "--", "head", "-c", "5M", "/dev/zero"
    with shoal_running(*command, cwd=tmp_path, stdout=subprocess.DEVNULL, **options) as run:
        assert run.wait().code == 1, run
    assert remedy in run.stderr
    assert all(line.startswith("shoal: ") for line in run.stderr.splitlines())
