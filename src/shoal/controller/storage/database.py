"""The job database's SQLite schema and migrations, and the checks made when it is opened.

A damaged database is refused and left unchanged.
"""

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
    """Open or create the job database, and migrate it to the current version.

    Unless `durable`, a commit survives a crash of the process but not of the machine.
    """
    version = _check_and_read_version(home)
    # Private, since it holds environments and the cluster's secret. SQLite's side files get the
    # same mode.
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


def record_last_job(home: Home, number: int) -> None:
    """Write the latest job number to a file beside the database.

    SQLite treats a damaged write-ahead log as empty, so only this file shows that jobs were lost.
    """
    flags = os.O_WRONLY | os.O_CREAT
    with suppress(OSError), open(os.open(home.last_job, flags, 0o600), "wb") as file:
        file.write(b"%19d\n" % number)  # in place, which is quick and needs no more disk space


def damaged(home: Home, how: str) -> Unavailable:
    """Return the error that reports a damaged database, with its remedy."""
    return Unavailable(
        f"the job database {home.database} is damaged: {how}. Nothing was changed. Restore it "
        f"from a backup, or move {home.root} away to start afresh."
    )


def _check_and_read_version(home: Home) -> int:
    """Check the database for damage, and return its schema version, or 0 if it is new."""
    # These files are created after the database, so if they exist it cannot be new.
    was_used = home.token.exists() or home.nodes.exists()
    if not home.database.exists() or not home.database.stat().st_size:
        if was_used:
            raise damaged(home, "it is missing or empty, though a controller has run here")
        return 0
    try:
        # Read-only, since closing a writer would merge the write-ahead log into the damaged file.
        with closing(sqlite3.connect(f"{home.database.as_uri()}?mode=ro", uri=True)) as db:
            (version,) = db.execute("PRAGMA user_version").fetchone()
            (tables,) = db.execute("SELECT count(*) FROM sqlite_schema").fetchone()
            (finding,) = db.execute("PRAGMA quick_check(1)").fetchone()
            last_job = last_job_number(db) if 0 < version <= len(_MIGRATIONS) else None
    except sqlite3.OperationalError:
        raise  # locked or not readable, which is not damage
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
    if last_job is not None and last_job < (recorded := _recorded_last_job(home)):
        raise Unavailable(
            f"the job database {home.database} has lost the jobs from {last_job + 1} to "
            f"{recorded}, as when its -wal file is damaged or gone. Nothing was changed. Put that "
            f"file back, or delete {home.last_job} to go on without those jobs."
        )
    return int(version)


def _recorded_last_job(home: Home) -> int:
    try:
        return int(home.last_job.read_bytes())
    except (FileNotFoundError, ValueError):
        return 0
