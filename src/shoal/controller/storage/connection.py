"""The open connection to the controller's database: its transactions, its errors and its upkeep."""

import secrets
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from msgspec.structs import replace

from shoal.controller.storage.database import (
    file_identities,
    open_database,
    read_mark,
    record_mark,
)
from shoal.controller.storage.erasure import Eraser
from shoal.errors import Unavailable
from shoal.protocol.codec import decode, encode
from shoal.protocol.home import Home
from shoal.util import clock
from shoal.util.limits import is_at_size_limit

_DISK_FULL_BELOW = 64 << 10


class Connection:
    """The open database, on which `Store` builds its queries. Failures raise Unavailable."""

    def __init__(self, home: Home, *, durable: bool) -> None:
        self._home = home
        with self._translate_errors():
            self._db = open_database(home, durable=durable)
            self._mark = read_mark(self._db)
            stored = self._setting("clock")
            self.clock_anchor = decode(stored.encode(), clock.Anchor) if stored else None
        record_mark(home, self._mark)
        # A database that is not durable is never opened again, so it can do without its names.
        self._files = file_identities(home) if durable else {}
        self._eraser = Eraser(self._db)

    def close(self) -> None:
        self._db.close()

    def check_files(self) -> None:
        """Raise Unavailable if a file of the open database has been deleted or replaced.

        SQLite would go on writing to the old file, which the next controller would not find.
        """
        found = file_identities(self._home) if self._files else {}
        for path, identity in self._files.items():
            if found[path] != identity:
                raise Unavailable(
                    f"{path} was deleted, moved or replaced while the controller ran. Running "
                    "workers go on. Put it back if you can, and run `shoal up` again."
                )

    def maintain(self) -> None:
        """Erase deleted environments, and store a step of the clock. Call this now and then.

        Whatever cannot be written is tried again at the next call.
        """
        with suppress(Unavailable), self._translate_errors():
            old, new = self.clock_anchor, clock.anchor()
            if old is None or replace(old, at=new.at) != new:
                with self._transaction():
                    pass  # every transaction stores the anchor
        self._eraser.erase()

    def erase_old_environments(self) -> None:
        """Once for each database, erase the environments that shoal 0.1.0 left in free pages."""
        with suppress(Unavailable), self._translate_errors():
            if self._setting("vacuumed") is None:
                self._db.execute("VACUUM")
                self._write("INSERT INTO settings VALUES ('vacuumed', ?)", [1])
        # The last controller may have been killed before it could erase.
        self._eraser.request()

    def probe(self) -> None:
        """Make a small write that means nothing, to learn whether the database can be written."""
        self._write("INSERT OR REPLACE INTO settings VALUES ('probe', ?)", [secrets.token_hex(8)])

    def _setting(self, name: str) -> str | None:
        rows = self._read("SELECT value FROM settings WHERE name = ?", name)
        return str(rows[0][0]) if rows else None

    def _read(self, query: str, *values: object) -> list[Any]:
        with self._translate_errors():
            return self._db.execute(query, values).fetchall()

    def _write(self, statement: str, *rows: Any) -> None:
        with self._transaction():
            self._db.executemany(statement, rows)

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        """Commit the block's writes, with the clock's anchor, and count them as one change."""
        self.check_files()
        anchor = clock.anchor()
        with self._translate_errors(), self._db:
            yield
            self._db.executemany(
                "INSERT OR REPLACE INTO settings VALUES (?, ?)",
                [("changes", self._mark.changes + 1), ("clock", encode(anchor).decode())],
            )
            mark = read_mark(self._db)
        self._mark, self.clock_anchor = mark, anchor
        record_mark(self._home, mark)

    def is_disk_full(self) -> bool:
        """Return whether the database's disk has no room, though no write may have failed yet."""
        try:
            disk = shutil.disk_usage(self._home.database)
        except OSError:
            return False
        return disk.total > 0 and disk.free < _DISK_FULL_BELOW  # some file systems give no size

    def is_at_size_limit(self) -> bool:
        """Return whether `ulimit -f` stops the database, which SQLite reports as an I/O error."""
        return any(is_at_size_limit(f"{self._home.database}{end}") for end in ("", "-wal", "-shm"))

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Turn an SQLite or decoding error into an Unavailable error that names the database."""
        try:
            yield
        except (sqlite3.Error, ValueError) as error:
            path = self._home.database
            cause = "it is too large. Raise `ulimit -f`" if self.is_at_size_limit() else error
            raise Unavailable(f"cannot use the job database {path}: {cause}") from error
