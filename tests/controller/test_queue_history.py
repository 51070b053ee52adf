"""The bound on a queue's history, and the file in which it is kept."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from shoal.controller.api.queue_history import KEPT_SECONDS, MAX_POINTS, QueueHistory, extend
from shoal.util.step_function import StepFunction

VERSION_1 = """{"version": 1, "at": 30.0, "shares": [{"queue": "a", "label": "big",
"used": {"times": [10.0, 20.0], "values": [0.5, 1.0]},
"guaranteed": {"times": [10.0], "values": [0.25]}}]}"""


def loaded(path):
    async def load():
        return QueueHistory(SimpleNamespace(listeners=[]), path).of("big", "a")

    return asyncio.run(load())


def test_a_busy_history_stays_bounded_and_keeps_its_means_and_its_gaps():
    rng, history, exact = random.Random(0), StepFunction(), StepFunction()
    day = 86400
    for now in range(0, 9 * day, 60):
        value = None if 4 * day <= now < 5 * day else rng.random() * (now // day + 1)
        extend(history, now, value)
        exact.set(now, value)
        assert len(history.times) <= MAX_POINTS
    assert now - KEPT_SECONDS - day < history.times[0] <= now - KEPT_SECONDS + 3600
    for start in (3 * day, 5 * day, 7 * day):
        assert history.mean(start, start + day) == pytest.approx(
            exact.mean(start, start + day), rel=1e-3
        )
    assert history.mean(4 * day, 5 * day - 1) is None
    assert history.at(now) == value


def test_a_saved_history_is_unknown_from_the_time_of_its_saving(tmp_path):
    (path := tmp_path / "history").write_text(VERSION_1)
    share = loaded(path)
    assert [share.used.at(time) for time in (5, 15, 25, 35)] == [None, 0.5, 1.0, None]
    assert share.guaranteed.at(25) == 0.25


@pytest.mark.parametrize(
    "text",
    ["", VERSION_1[:50], VERSION_1.replace(": 1,", ": 2,"), VERSION_1.replace("[0.25]", "[]")],
)
def test_a_damaged_file_only_begins_the_history_anew(tmp_path, caplog, text):
    (path := tmp_path / "history").write_text(text)
    assert loaded(path).used == StepFunction()
    assert "begins anew" in caplog.text
