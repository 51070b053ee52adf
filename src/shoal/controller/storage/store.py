"""Reads and writes of the controller's SQLite database: jobs, events, nodes, tokens and usage."""

import secrets
from collections.abc import Iterable

from msgspec import Struct, field
from msgspec.structs import replace

from shoal.controller.storage.database import (
    damaged,
)
from shoal.controller.storage.listing import MATCHES_FILTER, PAST_ALL_JOBS, ListingStore
from shoal.controller.storage.metrics import MetricStore
from shoal.controller.storage.usage import Entry, by_hour
from shoal.controller.unix_time import convert_charge, convert_ended_job
from shoal.lifecycle import Effects, Job, Reading
from shoal.protocol.api import JobFilter
from shoal.protocol.codec import decode, encode
from shoal.records.arrays import base_id, element_id, index_of
from shoal.records.jobs import Event, JobSpec, JobState
from shoal.records.nodes import NodeSpec
from shoal.util import clock

# These fields have their own tables, so that a small change to a large job is a small write.
_STORED_APART = ("spec", "workers")
# The stored name and the attribute of each of a job's other fields.
_JOB_FIELDS = [
    (stored, attribute)
    for stored, attribute in zip(Job.__struct_encode_fields__, Job.__struct_fields__, strict=True)
    if stored not in _STORED_APART
]


# Field names are spelt out so that renaming an attribute cannot change the job database.
class NodeRecord(Struct, frozen=True):
    """A stored node: its last declared size and label, and an admin's label or drain, if any."""

    declared: NodeSpec = field(name="declared")
    label: str | None = field(name="label", default=None)
    draining: bool = field(name="draining", default=False)
    drain_reason: str = field(name="drain_reason", default="")


class _JobEnd(Struct):
    """The part of a job's record that says when it ended."""

    finished_at: float = field(name="finished_at")


class Store(ListingStore, MetricStore):
    """The job database's queries. Each write is one transaction, and failures raise Unavailable."""

    def secret(self) -> str:
        """Return the secret that authenticates agents and workers, creating it on first use."""
        if (secret := self._setting("secret")) is None:
            secret = secrets.token_hex(32)
            self._write("INSERT INTO settings VALUES ('secret', ?)", [secret])
        return secret

    # Tokens and nodes

    def tokens(self) -> list[tuple[str, str, int]]:
        return self._read("SELECT hash, user, is_admin FROM tokens")

    def add_token(self, digest: str, user: str, is_admin: bool) -> None:
        self._write("INSERT INTO tokens VALUES (?, ?, ?)", [digest, user, is_admin])

    def revoke_tokens(self, user: str) -> None:
        self._write("DELETE FROM tokens WHERE user = ?", [user])

    def nodes(self) -> list[NodeRecord]:
        with self._translate_errors():
            return [decode(row, NodeRecord) for (row,) in self._read("SELECT record FROM nodes")]

    def put_nodes(self, records: Iterable[NodeRecord]) -> None:
        rows = [(record.declared.name, encode(record)) for record in records]
        self._write("INSERT OR REPLACE INTO nodes VALUES (?, ?)", *rows)

    def remove_node(self, name: str) -> None:
        self._write("DELETE FROM nodes WHERE name = ?", [name])

    # Jobs

    def last_job_number(self) -> int:
        return self._mark.last_job

    def commit(self, effects: Effects) -> None:
        """Write a batch of changed jobs, workers, events and usage in one transaction."""
        jobs = [job for job in effects.jobs.values() if not job.is_element]
        elements = [job for job in effects.jobs.values() if job.is_element]
        begun = (e.job for e in effects.events if e.seq == 1 or e.type == "job_revived")
        new = [job_id for job_id in begun if not effects.jobs[job_id].is_element]
        ended = [job for job in jobs if job.state.is_final]
        specs = {job_id: effects.jobs[job_id].spec for job_id in new}
        # An environment may hold secrets, and is of no use once its job has ended.
        specs |= {job.id: replace(job.spec, environment={}, explicit_variables=()) for job in ended}
        with self._transaction():
            self._db.executemany(
                "INSERT OR REPLACE INTO jobs VALUES (?, ?, ?, ?, ?, ?)", map(_job_row, jobs)
            )
            if elements:
                self._db.executemany(
                    "INSERT OR REPLACE INTO elements VALUES (?, ?, ?, ?, ?)",
                    map(_element_row, elements),
                )
            self._db.executemany(
                "INSERT OR REPLACE INTO specs VALUES (?, ?)",
                [(job_id, encode(spec)) for job_id, spec in specs.items()],
            )
            self._db.executemany(
                "INSERT OR REPLACE INTO workers VALUES (?, ?, ?)",
                [(*key, encode(worker)) for key, worker in effects.workers.items()],
            )
            self._db.executemany(
                "INSERT INTO events VALUES (?, ?, ?)",
                [(event.job, event.seq, encode(event)) for event in effects.events],
            )
            self._db.executemany(
                "INSERT OR REPLACE INTO readings VALUES (?, ?, ?)",
                [(reading.queue, reading.user, encode(reading)) for reading in effects.readings],
            )
            self._db.executemany(
                "INSERT INTO usage VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT (hour, user, queue) "
                "DO UPDATE SET cpu_seconds = cpu_seconds + ?4, gpu_seconds = gpu_seconds + ?5",
                by_hour(map(convert_charge, effects.charges)),
            )
        if any(job.spec.environment for job in ended):
            self._eraser.request()

    def unfinished_jobs(self) -> list[Job]:
        """Return the jobs and the arrays that have not ended, and then such elements."""
        jobs = self._jobs("finished_at IS NULL ORDER BY id")
        specs = {job.id: job.spec for job in jobs}
        query = "SELECT array, number, record FROM elements WHERE finished_at IS NULL ORDER BY 1, 2"
        return jobs + [self._element(specs[str(row[0])], *row) for row in self._read(query)]

    def elements(self, array: Job, first: int, last: int) -> list[Job]:
        """Return an array's stored elements with indices from `first` to `last`."""
        query = (
            "SELECT array, number, record FROM elements WHERE array = ? AND number BETWEEN ? AND ?"
        )
        return [self._element(array.spec, *row) for row in self._read(query, array.id, first, last)]

    def element_states(self, array_id: str) -> dict[int, JobState]:
        """Return the state of each of an array's stored elements, by its index."""
        rows = self._read("SELECT number, state FROM elements WHERE array = ?", array_id)
        return {index: JobState(state) for index, state in rows}

    def numbers_with_ends(self, since: float, first: int, limit: int) -> list[int]:
        """Return the numbers, from `first` up, of the jobs that ended since a time of `clock`.

        Unfinished arrays are among them, since some of their elements may have ended.
        """
        query = (
            "SELECT id FROM jobs INDEXED BY jobs_by_finish WHERE finished_at >= ?1 AND id >= ?2 "
            "UNION SELECT id FROM jobs INDEXED BY jobs_by_finish WHERE finished_at IS NULL "
            "AND id >= ?2 AND EXISTS (SELECT 1 FROM elements WHERE array = id) ORDER BY 1 LIMIT ?3"
        )
        return [number for (number,) in self._read(query, since, first, limit)]

    def ended_indices(self, array_id: str, since: float, first: int) -> list[int]:
        """Return the indices, from `first` up, of the elements that ended since a `clock` time."""
        query = (
            "SELECT number FROM elements WHERE array = ? AND finished_at >= ? AND number >= ? "
            "ORDER BY number"
        )
        return [index for (index,) in self._read(query, array_id, since, first)]

    def finished_jobs(
        self, wanted: JobFilter, before: int | None, limit: int, *, with_workers: bool
    ) -> list[Job]:
        """Return up to `limit` ended jobs that match, with ids below `before`, newest first."""
        # The unary plus stops SQLite from using the index on finished_at, which would need a sort.
        return self._jobs(
            f"id < ?1 AND +finished_at IS NOT NULL AND {MATCHES_FILTER} ORDER BY id DESC LIMIT ?5",
            *(before or PAST_ALL_JOBS, wanted.user, wanted.state, wanted.queue, limit),
            with_workers=with_workers,
        )

    def job(self, job_id: str) -> Job | None:
        if (index := index_of(job_id)) is not None:
            array = self.job(base_id(job_id))
            return next(iter(self.elements(array, index, index)), None) if array else None
        # SQLite would take "01" and "1.0" for 1.
        return next((job for job in self._jobs("id = ?", job_id) if job.id == job_id), None)

    def events(self, job_id: str, after: int, limit: int) -> list[Event]:
        """Return up to `limit` of a job's events after number `after`, in Unix time."""
        query = "SELECT record FROM events WHERE job = ? AND seq > ? ORDER BY seq LIMIT ?"
        with self._translate_errors():
            events = [decode(row, Event) for (row,) in self._read(query, job_id, after, limit)]
            if events and (offset := self._clock_offset(job_id)):
                return [replace(event, time=event.time + offset) for event in events]
        return events

    def delete_jobs(self, ended_before: float, limit: int) -> int:
        """Delete up to `limit` jobs that ended before a time of `clock`, and return how many.

        An array goes with all its elements, so it is the last job of a call.
        """
        query = (
            "SELECT id, EXISTS (SELECT 1 FROM elements WHERE array = id) FROM jobs "
            "WHERE finished_at < ? LIMIT ?"
        )
        rows = []
        for number, has_elements in self._read(query, ended_before, limit):
            rows.append((number,))
            if has_elements:
                break
        if rows:
            last = max(self.last_deleted(), *(number for (number,) in rows))
            with self._transaction():
                self._db.execute("INSERT OR REPLACE INTO settings VALUES ('deleted', ?)", [last])
                self._db.executemany("DELETE FROM jobs WHERE id = ?", rows)
                self._db.executemany("DELETE FROM steps WHERE base = ?", rows)
                self._delete_metrics(rows)
                for table in ("specs", "workers", "events"):
                    self._db.executemany(f"DELETE FROM {table} WHERE job = ?", rows)
                for table in ("workers", "events"):
                    self._db.execute(
                        f"DELETE FROM {table} WHERE job IN "
                        "(SELECT array || '_' || number FROM elements WHERE array = ?)",
                        rows[-1],
                    )
                self._db.execute("DELETE FROM elements WHERE array = ?", rows[-1])
        return len(rows)

    def last_deleted(self) -> int:
        """Return the highest number of any job that has been deleted, or 0."""
        return int(self._setting("deleted") or 0)

    def job_numbers(self, last: int) -> list[int]:
        """Return the numbers of the stored jobs, up to and including `last`."""
        return [number for (number,) in self._read("SELECT id FROM jobs WHERE id <= ?", last)]

    # Usage

    def readings(self) -> list[Reading]:
        """Return each user's decayed usage in each queue, by which fair share orders users."""
        with self._translate_errors():
            return [decode(row, Reading) for (row,) in self._read("SELECT record FROM readings")]

    def usage(self, hours: range) -> list[Entry]:
        """Return the total usage of each user in each queue over these clock hours."""
        query = (
            "SELECT min(hour), user, queue, sum(cpu_seconds), sum(gpu_seconds) FROM usage "
            "WHERE hour >= ? AND hour < ? GROUP BY user, queue"
        )
        return [Entry(*row) for row in self._read(query, hours.start, hours.stop)]

    def _jobs(self, condition: str, *values: object, with_workers: bool = True) -> list[Job]:
        query = "SELECT id, jobs.record, specs.record FROM jobs LEFT JOIN specs ON job = id WHERE "
        return [
            self._assemble(number, record, spec, with_workers)
            for number, record, spec in self._read(query + condition, *values)
        ]

    def _element(self, spec: JobSpec, array: int, index: int, record: bytes) -> Job:
        """Decode an element, and give it its array's spec, which may be slow to decode."""
        job_id = element_id(str(array), index)
        job = self._assemble(job_id, record, b'{"command":["-"]}', with_workers=True)
        job.spec = spec
        job.__post_init__()  # its indexes depend on the spec
        return job

    def _assemble(self, job_id: int | str, record: bytes, spec: bytes, with_workers: bool) -> Job:
        """Decode a job from its stored parts: its own record, its spec and its workers."""
        query = "SELECT slot, record FROM workers WHERE job = ?"
        rows = self._read(query, job_id) if with_workers else []
        try:
            workers = b",".join(b'"%d":%b' % row for row in rows)
            return decode(b'{"spec":%b,"workers":{%b},%b' % (spec, workers, record[1:]), Job)
        except (TypeError, ValueError) as error:
            raise damaged(self._home, f"job {job_id} cannot be read ({error})") from None

    def _clock_offset(self, job_id: str) -> float:
        """Return what to add to the stored times of a job's events to get Unix time."""
        query = "SELECT finished_at, record FROM {} AND finished_at IS NOT NULL"
        if (index := index_of(job_id)) is None:
            rows = self._read(query.format("jobs WHERE id = ?"), job_id)
        else:
            where = "elements WHERE array = ? AND number = ?"
            rows = self._read(query.format(where), base_id(job_id), index)
        for finished_at, record in rows:
            return round(decode(record, _JobEnd).finished_at - float(finished_at), 3)
        return clock.offset()


def _element_row(job: Job) -> tuple[object, ...]:
    return base_id(job.id), index_of(job.id), *_job_row(job)[3:]


def _job_row(job: Job) -> tuple[object, ...]:
    """Return a job's row, whose `finished_at` column keeps the controller's time for retention."""
    shown = convert_ended_job(job, clock.offset()) if job.state.is_final else job
    record = encode({stored: getattr(shown, attribute) for stored, attribute in _JOB_FIELDS})
    return job.id, job.request.user, job.request.queue, job.state, job.finished_at, record
