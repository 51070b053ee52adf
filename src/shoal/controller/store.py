"""The job database. A change is committed here before it is acknowledged or acted on."""

import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shoal.errors import Unavailable
from shoal.lifecycle import Effects, Job
from shoal.protocol.codec import decode, encode
from shoal.records.jobs import Event

# Entry n takes a database from version n to n + 1. Released entries never change.
_MIGRATIONS = [
    """
    CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE jobs (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        finished_at REAL,
        record BLOB NOT NULL
    );
    CREATE INDEX jobs_by_finish ON jobs (finished_at);
    CREATE TABLE specs (job INTEGER PRIMARY KEY, record BLOB NOT NULL);
    CREATE TABLE workers (
        job INTEGER, slot INTEGER, record BLOB NOT NULL, PRIMARY KEY (job, slot)
    ) WITHOUT ROWID;
    CREATE TABLE events (
        job INTEGER, seq INTEGER, record BLOB NOT NULL, PRIMARY KEY (job, seq)
    ) WITHOUT ROWID;
    """
]
# These have tables of their own, so that a small change to a large job is a small write.
_STORED_APART = ("spec", "workers")


class Store:
    def __init__(self, path: Path, *, durable: bool) -> None:
        """Unless `durable`, a commit survives a crash of the process but not of the machine."""
        self._path = path
        with self._explained():
            self._db = sqlite3.connect(path)
            self._migrate()
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'OFF'}")

    def close(self) -> None:
        self._db.close()

    def secret(self) -> str:
        """The cluster's secret, made on first use."""
        with self._explained(), self._db:
            fresh = secrets.token_hex(32)
            self._db.execute("INSERT OR IGNORE INTO settings VALUES ('secret', ?)", [fresh])
            return str(self._value("SELECT value FROM settings WHERE name = 'secret'"))

    def last_job_number(self) -> int:
        return int(self._value("SELECT seq FROM sqlite_sequence WHERE name = 'jobs'") or 0)

    def commit(self, effects: Effects) -> None:
        jobs = effects.jobs.values()
        with self._explained(), self._db:
            self._db.executemany(
                "INSERT OR REPLACE INTO jobs VALUES (?, ?, ?)",
                [(job.id, job.finished_at, _without_parts(job)) for job in jobs],
            )
            self._db.executemany(
                "INSERT INTO specs VALUES (?, ?)",
                [(e.job, encode(effects.jobs[e.job].spec)) for e in effects.events if e.seq == 1],
            )
            self._db.executemany(
                "INSERT OR REPLACE INTO workers VALUES (?, ?, ?)",
                [(*key, encode(worker)) for key, worker in effects.workers.items()],
            )
            self._db.executemany(
                "INSERT INTO events VALUES (?, ?, ?)",
                [(event.job, event.seq, encode(event)) for event in effects.events],
            )

    def unfinished_jobs(self) -> list[Job]:
        return self._jobs("WHERE finished_at IS NULL ORDER BY id")

    def job(self, job_id: str) -> Job | None:
        return next(iter(self._jobs("WHERE id = ?", job_id)), None)

    def events(self, job_id: str, after: int, limit: int) -> list[Event]:
        query = "SELECT record FROM events WHERE job = ? AND seq > ? ORDER BY seq LIMIT ?"
        with self._explained():
            return [
                decode(row, Event) for (row,) in self._db.execute(query, [job_id, after, limit])
            ]

    def _jobs(self, condition: str, *values: object) -> list[Job]:
        query = f"SELECT id, jobs.record, specs.record FROM jobs JOIN specs ON job = id {condition}"
        with self._explained():
            return [self._assemble(*row) for row in self._db.execute(query, values).fetchall()]

    def _assemble(self, job_id: int, record: bytes, spec: bytes) -> Job:
        rows = self._db.execute("SELECT slot, record FROM workers WHERE job = ?", [job_id])
        workers = b",".join(b'"%d":%b' % row for row in rows)
        return decode(b'{"spec":%b,"workers":{%b},%b' % (spec, workers, record[1:]), Job)

    def _value(self, query: str) -> Any:
        row = self._db.execute(query).fetchone()
        return row[0] if row else None

    def _migrate(self) -> None:
        version = self._value("PRAGMA user_version")
        if version > len(_MIGRATIONS):
            raise Unavailable(
                f"{self._path} has format {version}, and this shoal reads up to "
                f"{len(_MIGRATIONS)}. Upgrade shoal."
            )
        for number, script in enumerate(_MIGRATIONS[version:], start=version + 1):
            self._db.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT;")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, ValueError) as error:
            raise Unavailable(f"cannot use the job database {self._path}: {error}") from error


def _without_parts(job: Job) -> bytes:
    names = (name for name in Job.__struct_fields__ if name not in _STORED_APART)
    return encode({name: getattr(job, name) for name in names})
