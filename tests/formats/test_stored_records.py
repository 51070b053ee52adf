"""A database in which every stored field is set opens whole.

A field that is stored under another name reads back as its default, with no error. So this reads
every record, writes it to a new database, and compares the two.
"""

import json
import sqlite3
from contextlib import closing

import pytest
from formats.released import HERE, losses

from shoal.controller.storage.store import Store
from shoal.lifecycle import Effects
from shoal.protocol.codec import encode
from shoal.protocol.home import Home

KEYS = {
    "jobs": ["id"],
    "specs": ["job"],
    "workers": ["job", "slot"],
    "events": ["job", "seq"],
    "readings": ["queue", "user"],
    "nodes": ["name"],
    "tokens": ["hash"],
}


def new_home(directory):
    directory.mkdir()
    return Home(directory)


def released_home(directory, additions=()):
    home = new_home(directory)
    with closing(sqlite3.connect(directory / "shoal.db")) as db:
        for script in "every-field-2.sql", *additions:
            db.executescript((HERE / script).read_text())
    return home


def tables(directory):
    """Each table's rows by their keys, with the records parsed."""
    found = {table: {} for table in KEYS}
    with closing(sqlite3.connect(directory / "shoal.db")) as db:
        db.row_factory = sqlite3.Row
        for table, keys in KEYS.items():
            for row in map(dict, db.execute(f"SELECT * FROM {table}")):
                record = {"record": json.loads(row["record"])} if "record" in row else {}
                found[table][tuple(row[key] for key in keys)] = row | record
    return found


def copy(source, target):
    effects = Effects()
    for number in source.job_numbers(source.last_job_number()):
        job = effects.jobs[str(number)] = source.job(str(number))
        effects.workers.update({(job.id, slot): worker for slot, worker in job.workers.items()})
        effects.events.extend(source.events(job.id, 0, 100))
    effects.readings.extend(source.readings())
    target.commit(effects)
    target.put_nodes(source.nodes())
    for token in source.tokens():
        target.add_token(*token)


@pytest.mark.parametrize(
    "additions",
    [
        [],
        ["notice-fields-2.sql"],
        ["control-fields-3.sql"],
        ["batch-fields-3.sql"],
        ["use-fields-3.sql"],
        ["runs-fields-3.sql"],
        ["drain-fields-3.sql"],
    ],
    ids=["first", "notice", "control", "batch", "use", "runs", "drain"],
)
def test_every_stored_field_survives_being_read_and_written_back(tmp_path, additions):
    old, new = released_home(tmp_path / "old", additions), new_home(tmp_path / "new")
    released = tables(tmp_path / "old")
    assert all(released.values())
    with closing(Store(old, durable=False)) as source, closing(Store(new, durable=False)) as target:
        copy(source, target)
    assert losses(released, tables(tmp_path / "new")) == []


def test_a_steps_fields_survive_being_read(tmp_path):
    home = released_home(tmp_path / "old")
    Store(home, durable=False).close()  # which adds the table
    with closing(sqlite3.connect(home.database)) as db:
        db.executescript((HERE / "steps-3.sql").read_text())
        (stored,) = db.execute("SELECT record FROM steps").fetchone()
    with closing(Store(home, durable=False)) as store:
        ((key, step),) = store.running_steps()
        assert (key, store.steps(["1"])) == ("key", [step])
    assert losses(json.loads(stored), json.loads(encode(step))) == []


def test_a_shells_job_is_read_as_interactive(tmp_path):
    home = released_home(tmp_path / "old", ["terminal-fields-2.sql"])
    with closing(Store(home, durable=False)) as store:
        assert store.job("3").spec.is_interactive


def test_the_settings_and_the_usage_are_read(tmp_path):
    with closing(Store(released_home(tmp_path / "old"), durable=False)) as store:
        assert (store.secret(), store.last_deleted(), store.last_job_number()) == ("example", 1, 6)
        assert store.usage(range(100)) == [(10, "ana", "prod", 120.0, 60.0)]
