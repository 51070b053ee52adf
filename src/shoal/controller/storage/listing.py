"""The queries by which ended jobs are counted and searched without reading them whole."""

from msgspec import DecodeError, Struct, field, json

from shoal.controller.storage.steps import StepStore
from shoal.protocol.api import JobFilter
from shoal.protocol.codec import decode

# It must select the same jobs as `JobFilter.matches` does in Python.
MATCHES_FILTER = (
    "user = ifnull(?2, user) AND state = ifnull(?3, state) AND "
    "(?4 IS NULL OR instr(queue || '.', ?4 || '.') = 1)"
)
PAST_ALL_JOBS = (1 << 63) - 1


class Naming(Struct, frozen=True, gc=False):
    """The part of a `JobSpec` from which a job's name comes."""

    command: tuple[str, ...] = field(name="command")
    name: str = field(name="name", default="")


class ListingStore(StepStore):
    """The job database's queries for lists of ended jobs."""

    def count_finished(self, wanted: JobFilter) -> int:
        query = "SELECT count(*) FROM jobs WHERE finished_at IS NOT NULL"
        if wanted == JobFilter():  # the index alone answers this
            return int(self._read(query)[0][0])
        values = None, wanted.user, wanted.state, wanted.queue
        return int(self._read(f"{query} AND {MATCHES_FILTER}", *values)[0][0])

    def finished_namings(
        self, wanted: JobFilter, before: int | None, limit: int
    ) -> list[tuple[int, str, str, Naming]]:
        """Return the ids, users, queues and namings of what `finished_jobs` would return."""
        query = (
            "SELECT id, user, queue, specs.record FROM jobs CROSS JOIN specs ON job = id WHERE "
            f"id < ?1 AND +finished_at IS NOT NULL AND {MATCHES_FILTER} ORDER BY id DESC LIMIT ?5"
        )
        values = before or PAST_ALL_JOBS, wanted.user, wanted.state, wanted.queue, limit
        with self._translate_errors():
            rows = self._read(query, *values)
            return [(number, user, queue, _naming(spec)) for number, user, queue, spec in rows]


def _naming(spec: bytes) -> Naming:
    # msgspec's JSON is several times as fast as the codec's, but refuses bytes that are not UTF-8.
    try:
        return json.decode(spec, type=Naming)
    except DecodeError:
        return decode(spec, Naming)
