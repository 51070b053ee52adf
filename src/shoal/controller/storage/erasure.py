"""Erasure of deleted records, such as a job's environment, from the database's files.

SQLite's `secure_delete` zeroes a deleted record in the latest version of its page. Earlier versions
stay in the write-ahead log and in the main file, until a checkpoint empties one into the other.
"""

import sqlite3
import time
from contextlib import suppress

# A checkpoint waits for the disk several times, so a stream of short jobs shares one.
_CHECKPOINTS_PER_SECOND = 2.0
_BURST = 5.0


class Eraser:
    """Empties the write-ahead log after a deletion: at once, unless it has just done so often."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._is_due = False
        self._allowance, self._counted_at = _BURST, time.monotonic()

    def request(self) -> None:
        """Erase what has been deleted so far, now or in a later call of `erase`."""
        self._is_due = True
        self.erase()

    def erase(self) -> None:
        """Carry out a request, if one is open. A full disk or another reader leaves it open."""
        now = time.monotonic()
        earned = (now - self._counted_at) * _CHECKPOINTS_PER_SECOND
        self._allowance, self._counted_at = min(_BURST, self._allowance + earned), now
        if not self._is_due or self._allowance < 1:
            return
        self._allowance -= 1
        (patience,) = self._db.execute("PRAGMA busy_timeout").fetchone()
        self._db.execute("PRAGMA busy_timeout = 0")  # a backup must not hold the controller up
        with suppress(sqlite3.Error):
            is_busy, *_ = self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
            self._is_due = bool(is_busy)
        self._db.execute(f"PRAGMA busy_timeout = {patience}")
