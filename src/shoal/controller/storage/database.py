"""The job database's format, and opening it. A damaged one is refused and left as it is."""

import os
import sqlite3
from contextlib import closing, suppress

from shoal.errors import Unavailable
from shoal.protocol.home import Home

# Entry n takes a database from version n to n + 1. Released entries never change.
_MIGRATIONS = [
    """
    CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE tokens (hash TEXT PRIMARY KEY, user TEXT NOT NULL, is_admin INTEGER NOT NULL);
    CREATE TABLE nodes (name TEXT PRIMARY KEY, record BLOB NOT NULL);
    CREATE TABLE jobs (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        user TEXT NOT NULL,
        queue TEXT NOT NULL,
        state TEXT NOT NULL,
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
    ) WITHOUT ROWID
    """,
    """
    CREATE TABLE usage (
        hour INTEGER,
        user TEXT,
        queue TEXT,
        cpu_seconds REAL NOT NULL,
        gpu_seconds REAL NOT NULL,
        PRIMARY KEY (hour, user, queue)
    ) WITHOUT ROWID;
    CREATE TABLE readings (
        queue TEXT, user TEXT, record BLOB NOT NULL, PRIMARY KEY (queue, user)
    ) WITHOUT ROWID
    """,
]


def open_database(home: Home, *, durable: bool) -> sqlite3.Connection:
    """Unless `durable`, a commit survives a crash of the process but not of the machine."""
    version = _inspect(home)
    # It holds environments and the cluster's secret. SQLite gives its side files the same mode.
    os.close(os.open(home.database, os.O_CREAT, 0o600))
    db = sqlite3.connect(home.database)
    db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'OFF'}")
    db.execute("PRAGMA journal_mode = WAL")
    for number, script in enumerate(_MIGRATIONS[version:], start=version + 1):
        db.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT;")
    if version < len(_MIGRATIONS):
        db.execute("PRAGMA wal_checkpoint")
    return db


def last_job_number(db: sqlite3.Connection) -> int:
    row = db.execute("SELECT seq FROM sqlite_sequence WHERE name = 'jobs'").fetchone()
    return int(row[0]) if row else 0


def note_last_job(home: Home, number: int) -> None:
    """SQLite takes a damaged log for an empty one, so only a note outside it shows the loss."""
    flags = os.O_WRONLY | os.O_CREAT
    with suppress(OSError), open(os.open(home.last_job, flags, 0o600), "wb") as file:
        file.write(b"%19d\n" % number)  # in place, which is quick and needs no more room


def damaged(home: Home, how: str) -> Unavailable:
    return Unavailable(
        f"the job database {home.database} is damaged: {how}. Nothing was changed. Restore it "
        f"from a backup, or move {home.root} away to start afresh."
    )


def _inspect(home: Home) -> int:
    """The stored format's version, or 0 for a new folder."""
    # These are made only once the database is, so with them it cannot be new.
    was_used = home.token.exists() or home.nodes.exists()
    if not home.database.exists() or not home.database.stat().st_size:
        if was_used:
            raise damaged(home, "it is missing or empty, though a controller has run here")
        return 0
    try:
        # Read-only, since closing a writer would fold its log into the damaged file.
        with closing(sqlite3.connect(f"{home.database.as_uri()}?mode=ro", uri=True)) as db:
            (version,) = db.execute("PRAGMA user_version").fetchone()
            (tables,) = db.execute("SELECT count(*) FROM sqlite_schema").fetchone()
            (finding,) = db.execute("PRAGMA quick_check(1)").fetchone()
            last_job = last_job_number(db) if 0 < version <= len(_MIGRATIONS) else None
    except sqlite3.OperationalError:
        raise  # locked or not readable, which is no damage
    except (sqlite3.Error, ValueError) as error:
        raise damaged(home, str(error)) from None
    if finding != "ok":
        raise damaged(home, finding.splitlines()[-1])
    if version < 1 and (tables or was_used):
        raise damaged(home, "it does not hold shoal's tables")
    if version > len(_MIGRATIONS):
        raise Unavailable(
            f"{home.database} has format {version}, and this shoal reads up to "
            f"{len(_MIGRATIONS)}. Upgrade shoal."
        )
    if last_job is not None and last_job < (noted := _noted_last_job(home)):
        raise Unavailable(
            f"the job database {home.database} has lost the jobs from {last_job + 1} to {noted}, "
            "as when its -wal file is damaged or gone. Nothing was changed. Put that file back, "
            f"or delete {home.last_job} to go on without those jobs."
        )
    return int(version)


def _noted_last_job(home: Home) -> int:
    try:
        return int(home.last_job.read_bytes())
    except (FileNotFoundError, ValueError):
        return 0
