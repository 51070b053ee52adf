"""Workers' logs: telling stdout from stderr, reading the tail, and writing to a full disk."""

import random

import pytest

from shoal.node.files import NodeFiles
from shoal.node.logs import LogWriter, last_lines, read_extent
from shoal.protocol.messages import LogPosition
from shoal.records.jobs import WorkerId

WORKER = WorkerId("1", 0, 0)


@pytest.fixture
def files(tmp_path):
    files = NodeFiles(tmp_path)
    files.job(WORKER.job).mkdir(parents=True)
    return files


@pytest.mark.parametrize("seed", range(5))
def test_any_extent_tells_the_stream_of_each_byte(files, seed):
    rng = random.Random(seed)
    writer, written = LogWriter(files, WORKER), []
    for _ in range(50):
        data, is_stderr = rng.randbytes(rng.randint(1, 4)), rng.random() < 0.5
        writer.write(data, is_stderr)
        written += [(byte, is_stderr) for byte in data]
    for offset in range(len(written) + 2):
        limit = rng.randint(1, 20)
        extent, data = read_extent(files, LogPosition(WORKER, offset), limit, closed=True)
        streams = [sum(at <= index for at in extent.switches) % 2 for index in range(len(data))]
        assert list(zip(data, streams, strict=True)) == written[offset : offset + limit]
        assert extent.size == len(written)


@pytest.mark.parametrize(
    ("log", "lines", "tail"),
    [
        pytest.param(b"", 2, b"", id="empty"),
        pytest.param(b"a\nb\nc\n", 2, b"b\nc\n", id="a last newline begins no line"),
        pytest.param(b"a\nb\nc", 2, b"b\nc", id="an unfinished line counts"),
        pytest.param(b"a\nb\n", 5, b"a\nb\n", id="fewer than asked"),
        pytest.param(b"a\nb\n", 0, b"", id="none"),
        pytest.param(b"a\n" + b"b" * 200_000, 1, b"b" * 200_000, id="across blocks"),
    ],
)
def test_tail(files, log, lines, tail):
    files.log(WORKER).write_bytes(log)
    assert read_extent(files, LogPosition(WORKER, tail=lines), 1 << 20, closed=True)[1] == tail


def test_last_lines_of_one_huge_line_are_cut_short(files):
    files.log(WORKER).write_bytes(b"x" * 100_000 + b"\xff")
    assert last_lines(files.log(WORKER), limit=4) == "xxx\ufffd"


def test_a_log_that_does_not_exist_is_empty(files):
    extent, data = read_extent(files, LogPosition(WORKER), 10, closed=False)
    assert (extent.size, data) == (0, b"")


def test_a_full_disk_costs_only_output(files):
    files.log(WORKER).symlink_to("/dev/full")
    writer = LogWriter(files, WORKER)
    writer.write(b"12345", False)
    writer.write(b"678", False)
    assert writer.dropped == 8
