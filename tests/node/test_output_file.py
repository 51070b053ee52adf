"""An `--output` file whose disk fills and is freed, or whose lock is stuck."""

import resource
import subprocess
import sys
from contextlib import closing

import pytest

from shoal.node import output_file
from shoal.node.files import NodeFiles
from shoal.node.logs import LogWriter
from shoal.protocol.messages import Launch
from shoal.records.jobs import WorkerId

WORKER = WorkerId("1", 0, 0)
HOLDS_LOCK = """
import fcntl
fcntl.lockf(file := open("a/out", "a"), fcntl.LOCK_EX)
input("locked\\n")
"""


@pytest.fixture
def open_output(tmp_path):
    def open_output(directory=tmp_path, **fields):
        launch = Launch(
            worker=WORKER,
            command=(),
            directory=str(directory),
            environment={},
            output="a/out",
            **fields,
        )
        return closing(output_file.OutputFile(launch, log))

    with closing(LogWriter(NodeFiles(tmp_path), WORKER)) as log:
        yield open_output


def test_the_file_says_what_a_full_disk_lost(open_output, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with open_output() as file:
        resource.setrlimit(resource.RLIMIT_FSIZE, (4, limits[1]))
        try:
            file.write(b"0123456789")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        file.write(b"later")
    assert (tmp_path / "a/out").read_text() == "0123\n[shoal: 6 bytes could not be stored]\nlater"


def test_a_lock_that_is_never_released_loses_nothing(open_output, tmp_path, monkeypatch):
    monkeypatch.setattr(output_file, "_LOCK_TIMEOUT", 0.01)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with open_output(is_output_shared=True) as file:
        with subprocess.Popen([sys.executable, "-c", HOLDS_LOCK], cwd=tmp_path, **pipes) as holder:
            holder.stdout.readline()
            file.write(b"whole\npart")
            holder.kill()
        assert (tmp_path / "a/out").read_text() == "whole\n"
    assert (tmp_path / "a/out").read_text() == "whole\npart"


def test_a_missing_directory_of_the_job_is_not_made(open_output, tmp_path):
    with pytest.raises(FileNotFoundError):
        open_output(tmp_path / "absent")
    assert not (tmp_path / "absent").exists()
