"""The migration that adds arrays loses nothing, and an array that it then stored opens whole."""

import sqlite3
from contextlib import closing

from formats.released import HERE

from shoal.controller.storage.store import Store
from shoal.lifecycle.state import ArrayState
from shoal.protocol.home import Home
from shoal.records.jobs import JobState


def home_with(directory, dump):
    home = Home(directory)
    with closing(sqlite3.connect(home.database)) as db:
        db.executescript((HERE / dump).read_text())
    return home


def contents(home):
    with closing(sqlite3.connect(home.database)) as db:
        return db.execute("PRAGMA user_version").fetchone()[0], set(db.iterdump())


def test_a_database_with_waiting_and_running_jobs_keeps_every_row(tmp_path):
    home = home_with(tmp_path, "database-2.sql")
    old_version, before = contents(home)
    with closing(Store(home, durable=True)) as store:
        jobs = [(job.id, job.state, len(job.holding)) for job in store.unfinished_jobs()]
    new_version, after = contents(home)
    assert jobs == [("3", "running", 2), ("4", "queued", 0)]
    assert old_version == 2 < new_version
    assert before <= after


def test_an_array_in_mid_run(tmp_path):
    with closing(Store(home_with(tmp_path, "arrays-3.sql"), durable=False)) as store:
        array, running, queued = store.unfinished_jobs()
        ended = {JobState.FAILED: 1, JobState.CANCELLED: 1}
        assert array.array == ArrayState(next=3, early={4}, ended=ended, first_failed="1_0")
        assert (array.spec.array, array.had_variables) == ("0-10:2%2", True)
        assert (running.id, list(running.holding), queued.id) == ("1_2", [0], "1_4")
        assert queued.spec.environment == {"A": "b"}
        assert store.job("1_0").failure.exit_code == 3
        assert store.events("1_8", 0, 10)[-1].type == "job_cancelled"
