"""The HTTP API's requests that act on many jobs at once, and their reply."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from shoal.records.control import Changes
from shoal.records.jobs import JobState

MAX_NAMED_JOBS = 10_000

Ids = Annotated[list[str], Meta(max_length=MAX_NAMED_JOBS)]


class Named(Struct, frozen=True, forbid_unknown_fields=True):
    """The ids of jobs, of arrays or of elements."""

    jobs: Ids


class Selection(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The jobs to cancel: those that meet every condition that is given."""

    jobs: Ids = []
    mine: bool = False
    name: str | None = None
    queue: str | None = None  # or any below it
    state: Literal["queued", "held", "running"] | None = None

    @property
    def has_filter(self) -> bool:
        return self.mine or (self.name, self.queue, self.state) != (None, None, None)


class Update(Struct, frozen=True, forbid_unknown_fields=True):
    """A request to change a job's options."""

    job: str
    changes: Changes


class Cancelled(Struct, frozen=True):
    """The ids of the `jobs` that a cancel stops, and of those named that had already `ended`."""

    jobs: list[str]
    ended: dict[str, JobState]
