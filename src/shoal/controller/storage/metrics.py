"""Reads and writes of jobs' logged metrics in the controller's database.

A job has one series for each name, with one point for each step. Several processes may log a name,
as a gang's ranks do. The series follows one of them, its writer: the lowest rank that still logs
it. The others only fill in steps that are missing.
"""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

from shoal.controller.storage.steps import StepStore
from shoal.records.arrays import base_id
from shoal.records.metrics import (
    MAX_NAMES,
    MAX_POINTS,
    MAX_STEP,
    Logged,
    Series,
    Value,
    thinned,
    to_json,
)

# A series goes over to a higher rank once its writer has not logged it for this many seconds.
_WRITER_TIMEOUT = 5.0


class Report(NamedTuple):
    """What one process has sent, and the Unix time at which that arrived."""

    job: str
    slot: int
    rank: int  # among the processes of its worker
    process: str
    time: float
    logged: Iterable[Logged]


class _Writer(NamedTuple):
    """The process that a series follows. Adding `first_step` to its count of calls gives a step."""

    slot: int
    rank: int
    process: str
    logged_at: float
    first_step: int


class MetricStore(StepStore):
    """The queries of the tables of series and their points. SQLite stores NaN as NULL."""

    def add_metrics(self, reports: Iterable[Report]) -> list[list[str]]:
        """Store reports in one transaction, and return for each the names that found no room.

        Storing a report twice changes nothing but its times.
        """
        with self._transaction():
            return [
                [logged.name for logged in report.logged if not self._add(report, logged)]
                for report in reports
            ]

    def latest_metrics(self, job_id: str) -> dict[str, Value]:
        query = "SELECT name, latest FROM series WHERE base = ? AND job = ? ORDER BY id"
        rows = self._read(query, int(base_id(job_id)), job_id)
        return {name: to_json(_number(value)) for name, value in rows}

    def metrics(self, job_id: str, names: Collection[str], points: int) -> list[Series]:
        """Return a job's series with these names, or all, each thinned to at most `points`."""
        query = "SELECT id, name FROM series WHERE base = ? AND job = ? ORDER BY id"
        return [
            Series.of(name, thinned(self._points(series), points))
            for series, name in self._read(query, int(base_id(job_id)), job_id)
            if not names or name in names
        ]

    def _delete_metrics(self, bases: list[tuple[int]]) -> None:
        of_base = "SELECT id FROM series WHERE base = ?"
        self._db.executemany(f"DELETE FROM points WHERE series IN ({of_base})", bases)
        self._db.executemany("DELETE FROM series WHERE base = ?", bases)

    def _add(self, report: Report, logged: Logged) -> bool:
        """Merge points into their series. Return False if the job may have no further name."""
        key = int(base_id(report.job)), report.job
        query = (
            "SELECT id, slot, rank, process, logged_at, first_step, "
            "(SELECT max(step) FROM points WHERE series = id) "
            "FROM series WHERE base = ? AND job = ? AND name = ?"
        )
        final_step, latest, age = logged.points[-1]
        own = _Writer(report.slot, report.rank, report.process, report.time - age, 0)
        writer: _Writer | None = own
        if row := self._db.execute(query, (*key, logged.name)).fetchone():
            series, *stored, last_step = row
            writer = _next_writer(_Writer(*stored), own, logged, last_step)
        elif (series := self._new_series(key, logged.name)) is None:
            return False
        if writer is None and logged.is_counted:
            return True  # its count need not be in step with the writer's
        first = writer.first_step if writer and logged.is_counted else 0
        rows = [
            (series, min(first + step, MAX_STEP), value, round(report.time - age, 3))
            for step, value, age in logged.points
        ]
        on_conflict = "REPLACE" if writer else "IGNORE"
        self._db.executemany(f"INSERT OR {on_conflict} INTO points VALUES (?, ?, ?, ?)", rows)
        if writer is not None:
            self._db.execute(
                "UPDATE series SET (slot, rank, process, logged_at, first_step, latest) = "
                "(?, ?, ?, ?, ?, ?) WHERE id = ?",
                (*writer, latest, series),
            )
        elif final_step > last_step:
            self._db.execute("UPDATE series SET latest = ? WHERE id = ?", (latest, series))
        self._thin(series)
        return True

    def _new_series(self, key: tuple[int, str], name: str) -> int | None:
        insert = (
            "INSERT INTO series (base, job, name) SELECT ?1, ?2, ?3 FROM jobs WHERE id = ?1 "
            "AND (SELECT count(*) FROM series WHERE base = ?1 AND job = ?2) < ?4"
        )
        cursor = self._db.execute(insert, (*key, name, MAX_NAMES))
        return cursor.lastrowid if cursor.rowcount else None

    def _thin(self, series: int) -> None:
        if self._read("SELECT count(*) FROM points WHERE series = ?", series)[0][0] > MAX_POINTS:
            points = self._points(series)
            dropped = [
                (series, step) for step in points.keys() - thinned(points, MAX_POINTS).keys()
            ]
            self._db.executemany("DELETE FROM points WHERE series = ? AND step = ?", dropped)

    def _points(self, series: int) -> dict[int, tuple[float, float]]:
        rows = self._read("SELECT step, value, time FROM points WHERE series = ?", series)
        return {step: (_number(value), time) for step, value, time in rows}


def _next_writer(old: _Writer, new: _Writer, logged: Logged, last_step: int) -> _Writer | None:
    """Return `new` as the writer of a series that `old` has had, or None if `old` keeps it."""
    is_recent = new.logged_at - old.logged_at < _WRITER_TIMEOUT
    old_rank, new_rank = (old.slot, old.rank), (new.slot, new.rank)
    if new.process == old.process or (is_recent and new_rank < old_rank):
        return new._replace(first_step=old.first_step)
    if is_recent and new_rank > old_rank:
        return None
    return new._replace(first_step=last_step + 1 - logged.points[0][0] * logged.is_counted)


def _number(stored: float | None) -> float:
    return math.nan if stored is None else stored
