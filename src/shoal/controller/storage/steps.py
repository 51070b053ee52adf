"""Reads and writes of the steps in the controller's database."""

from collections.abc import Iterable

from shoal.controller.storage.connection import Connection
from shoal.protocol.codec import decode, encode
from shoal.records.arrays import JOB_ID, base_id, index_of
from shoal.records.steps import Step

_IDS_PER_QUERY = 500


class StepStore(Connection):
    """The queries of the table of steps. A step's key is kept only while the step runs."""

    def put_step(self, step: Step, key: str | None) -> None:
        row = int(base_id(step.job)), step.job, step.number, key, encode(step)
        self._write("INSERT OR REPLACE INTO steps VALUES (?, ?, ?, ?, ?)", row)

    def next_step_number(self, job_id: str) -> int:
        query = "SELECT ifnull(max(number), -1) + 1 FROM steps WHERE base = ? AND job = ?"
        return int(self._read(query, int(base_id(job_id)), job_id)[0][0])

    def latest_steps(self, job_id: str, skip: int, limit: int) -> list[Step]:
        """Return up to `limit` of one job's steps, newest first, after the newest `skip`."""
        query = (
            "SELECT record FROM steps WHERE base = ? AND job = ? AND number >= 0 "
            "ORDER BY number DESC LIMIT ? OFFSET ?"
        )
        rows = self._read(query, int(base_id(job_id)), job_id, limit, skip)
        with self._translate_errors():
            return [decode(record, Step) for (record,) in rows]

    def running_steps(self) -> list[tuple[str, Step]]:
        rows = self._read("SELECT key, record FROM steps WHERE key IS NOT NULL")
        with self._translate_errors():
            return [(key, decode(record, Step)) for key, record in rows]

    def steps(self, job_ids: Iterable[str]) -> list[Step]:
        """Return the steps of these jobs and of these arrays' elements, oldest job first."""
        wanted = {job_id for job_id in job_ids if JOB_ID.fullmatch(job_id)}
        bases = sorted({int(base_id(job_id)) for job_id in wanted})
        found = []
        for start in range(0, len(bases), _IDS_PER_QUERY):
            some = ",".join(map(str, bases[start : start + _IDS_PER_QUERY]))
            query = f"SELECT base, job, number, record FROM steps WHERE base IN ({some})"
            found += [
                (base, index_of(job_id) or 0, number, record)
                for base, job_id, number, record in self._read(query)
                if number >= 0 and (job_id in wanted or str(base) in wanted)
            ]
        with self._translate_errors():
            return [decode(row[-1], Step) for row in sorted(found)]
