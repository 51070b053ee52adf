"""The parts into which the dashboard cuts a log join up to the whole of it."""

import random

import pytest

from shoal.controller.web.dashboard.job.log_parts import part_of
from shoal.display.terminal_text import as_on_terminal
from shoal.protocol.api import Output
from shoal.protocol.messages import LogExtent
from shoal.records.jobs import WorkerId

LIMIT = 64


def read(log, offset, *, closed=False):
    extent = LogExtent(WorkerId("1", 0, 0), offset, len(log) - offset, [], len(log), closed)
    return Output(extent, log[offset:])


def random_log(rng):
    lines = ["loss é\n", "\n", "\x1b[32mok\x1b[0m\r\n", "1%\r2%\r100%\n", "日本語" * 40 + "\n"]
    return "".join(rng.choices(lines, k=60)).encode()


@pytest.mark.parametrize("seed", range(10))
def test_following_a_growing_log_shows_each_line_once(seed):
    rng = random.Random(seed)
    log, text, end, written = random_log(rng), "", 0, 0
    while end < len(log):
        written = min(len(log), written + rng.randint(1, 90))
        part = part_of(read(log[:written], end), LIMIT)
        assert part.start == end
        text, end = text + part.text, part.end
    assert text == as_on_terminal(log.decode())


@pytest.mark.parametrize("seed", range(10))
def test_going_back_from_the_end_reaches_the_start_and_shows_each_line_once(seed):
    log = random_log(random.Random(seed))
    text, end = "", len(log)
    while end:
        offset = max(0, end - LIMIT)
        part = part_of(read(log, offset), end - offset, may_begin_in_line=True, ends_there=True)
        assert part.start < part.end == end
        text, end = part.text + text, part.start
    assert text == as_on_terminal(log.decode())


def test_a_progress_bar_is_shown_at_its_latest_and_read_again_only_from_there():
    log = b"start\n\r10%\r20%"
    part = part_of(read(log, 0), LIMIT)
    assert (part.text, part.unfinished, log[part.end :]) == ("start\n", "20%", b"20%")
    assert part_of(read(log, 0, closed=True), LIMIT).text == "start\n20%"
