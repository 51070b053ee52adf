"""The job database's SQLite schema and migrations, and the checks made when it is opened.

A damaged database is refused and left unchanged.
"""

import logging
import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from shoal.errors import Unavailable
from shoal.protocol import environment
from shoal.protocol.home import Home

logger = logging.getLogger(__name__)

_OLDEST_SQLITE = (3, 24)  # the first with ON CONFLICT DO UPDATE
_MAX_PATH_BYTES = 512 - len("-journal")  # SQLite's limit, less its longest suffix
_NETWORK_FILE_SYSTEMS = (
    *("nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "panfs", "wekafs", "afs", "9p"),
    *("fuse.sshfs", "fuse.glusterfs", "fuse.ceph", "fuse.juicefs", "fuse.rclone", "fuse.s3fs"),
    *("fuse.gcsfuse", "virtiofs"),
)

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
    # An array is a row of `jobs`, whose spec its elements share. Their workers and events are
    # stored under their ids, as text. The `base` of a step or a series is the number of its job
    # or array.
    """
    CREATE TABLE steps (
        base INTEGER,
        job TEXT,
        number INTEGER,
        key TEXT,
        record BLOB NOT NULL,
        UNIQUE (base, job, number)
    );
    CREATE INDEX running_steps ON steps (key) WHERE key IS NOT NULL;
    CREATE TABLE elements (
        array INTEGER,
        number INTEGER,
        state TEXT NOT NULL,
        finished_at REAL,
        record BLOB NOT NULL,
        UNIQUE (array, number)
    );
    CREATE INDEX unfinished_elements ON elements (array, number) WHERE finished_at IS NULL;
    CREATE TABLE series (
        id INTEGER PRIMARY KEY,
        base INTEGER NOT NULL,
        job TEXT NOT NULL,
        name TEXT NOT NULL,
        latest REAL,
        slot INTEGER,
        rank INTEGER,
        process TEXT,
        logged_at REAL,
        first_step INTEGER,
        UNIQUE (base, job, name)
    );
    CREATE TABLE points (
        series INTEGER, step INTEGER, value REAL, time REAL NOT NULL, PRIMARY KEY (series, step)
    ) WITHOUT ROWID
    """,
]


class HighWaterMark(NamedTuple):
    """How far a database has got: its latest job number, and its count of transactions."""

    last_job: int = 0
    changes: int = 0


def open_database(home: Home, *, durable: bool) -> sqlite3.Connection:
    """Open or create the job database, and migrate it to the current version.

    Unless `durable`, a commit survives a crash of the process but not of the machine.
    """
    _check_requirements(home, environment.HOME if durable else "TMPDIR")
    if durable and (kind := _file_system_of(home.root)).startswith(_NETWORK_FILE_SYSTEMS):
        logger.warning(
            "%s is on a network file system (%s), where the job database can be damaged. Set %s "
            "to a directory on a local disk.",
            *(home.root, kind, environment.HOME),
        )
    version = _check_and_read_version(home)
    # Private, since it holds environments and the cluster's secret. SQLite's side files get the
    # same mode.
    os.close(os.open(home.database, os.O_CREAT, 0o600))
    db = sqlite3.connect(home.database)
    db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'OFF'}")
    db.execute("PRAGMA journal_mode = WAL")
    db.execute("PRAGMA secure_delete = ON")
    for number, script in enumerate(_MIGRATIONS[version:], start=version + 1):
        db.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT;")
    if version < len(_MIGRATIONS):
        db.execute("PRAGMA wal_checkpoint")
    return db


def read_mark(db: sqlite3.Connection) -> HighWaterMark:
    last_job = db.execute("SELECT seq FROM sqlite_sequence WHERE name = 'jobs'").fetchone()
    changes = db.execute("SELECT value FROM settings WHERE name = 'changes'").fetchone()
    return HighWaterMark(*(int(row[0]) if row else 0 for row in (last_job, changes)))


def record_mark(home: Home, mark: HighWaterMark) -> None:
    """Write the database's high-water mark to a file beside it. Call this after each commit.

    SQLite ignores the damaged part of a write-ahead log, so only this file shows the loss. After a
    crash or a loss of power the file may be behind the database, but it is never ahead.
    """
    flags = os.O_WRONLY | os.O_CREAT
    with suppress(OSError), open(os.open(home.last_job, flags, 0o600), "wb", 0) as file:
        file.write(b"%19d\n%19d\n" % mark)  # in place, which is quick and needs no more disk space


def file_identities(home: Home) -> dict[str, tuple[int, int] | None]:
    """Return the device and inode of each of the database's files, or None for a missing one."""
    found: dict[str, tuple[int, int] | None] = {}
    for suffix in ("", "-wal", "-shm"):
        path = f"{home.database}{suffix}"
        try:
            status = os.stat(path)
            found[path] = status.st_dev, status.st_ino
        except OSError:
            found[path] = None
    return found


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
            (tables,) = db.execute("SELECT count(*) FROM sqlite_master").fetchone()
            (finding,) = db.execute("PRAGMA quick_check(1)").fetchone()
            mark = read_mark(db) if 0 < version <= len(_MIGRATIONS) else None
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
    if mark is not None and (lost := _describe_loss(mark, _recorded_mark(home))):
        raise Unavailable(
            f"the job database {home.database} has lost {lost}, as when its -wal file is damaged "
            f"or gone, or a backup was restored. Nothing was changed. Put that file back, or "
            f"delete {home.last_job} to go on without them, and then repeat any recent "
            "`shoal cancel`, `tokens revoke` or `nodes drain`."
        )
    return int(version)


def _describe_loss(found: HighWaterMark, recorded: HighWaterMark) -> str:
    if found.last_job < recorded.last_job:
        return f"the jobs from {found.last_job + 1} to {recorded.last_job} and other changes"
    return "its latest changes" if found.changes < recorded.changes else ""


def _recorded_mark(home: Home) -> HighWaterMark:
    try:
        return HighWaterMark(*map(int, home.last_job.read_bytes().split()[:2]))
    except (FileNotFoundError, ValueError):
        return HighWaterMark()


def _check_requirements(home: Home, variable: str) -> None:
    """Refuse an SQLite that is too old, and a path, chosen by `variable`, that is too long."""
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise Unavailable(
            f"this Python uses SQLite {sqlite3.sqlite_version}, and shoal needs "
            f"{'.'.join(map(str, _OLDEST_SQLITE))} or later. Use a newer Python, such as conda's."
        )
    if (length := len(os.fsencode(os.path.realpath(home.database)))) > _MAX_PATH_BYTES:
        raise Unavailable(
            f"the job database's path is too long: it has {length} bytes, and SQLite takes up to "
            f"{_MAX_PATH_BYTES}. Set {variable} to a shorter path."
        )


def _file_system_of(directory: Path) -> str:
    """Return the type of the file system that holds a directory, or "" if it is unknown."""
    with suppress(OSError):
        # Of several mounts on one point, the last is the one in use.
        kinds = {Path(m.mountpoint): m.fstype for m in psutil.disk_partitions(all=True)}
        real = directory.resolve()
        return next((kinds[path] for path in (real, *real.parents) if path in kinds), "")
    return ""
