"""The request and the reply of a search for jobs, which lists an array's elements one by one."""

from typing import Annotated, Self

from msgspec import DecodeError, Meta, Struct, json

from shoal.protocol.api import LATEST_TIME, Amount
from shoal.protocol.codec import decode, encode
from shoal.records.batch import Cause, PastRun
from shoal.records.dependencies import Dependency
from shoal.records.jobs import JobState

MAX_SEARCHED = 100_000
_Words = Annotated[list[str], Meta(max_length=MAX_SEARCHED)]
_Place = Annotated[int, Meta(ge=0, le=10**18)]


class Search(Struct, frozen=True, kw_only=True):
    """The conditions that a job must all meet. An empty list matches any job."""

    jobs: _Words = []  # an array's id stands for its elements. Unknown ids are passed over
    users: _Words = []
    mine: bool = False  # adds the caller to `users`
    # The caller's account on their machine. In `users` it means the caller, unless it is a user.
    login: str | None = None
    names: _Words = []
    # Jobs that ended at this Unix time or later are listed too. None lists only unfinished ones.
    ended_after: Annotated[float, Meta(ge=0, le=LATEST_TIME)] | None = None
    page: tuple[_Place, _Place] | None = None  # the `next_page` of the last reply


class Place(Struct, frozen=True, gc=False):
    """Where a worker runs or ran."""

    node: str
    gpus: tuple[str, ...]


# These are in no cycle, and thousands of tracked objects would set off the garbage collector.
class JobSummary(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """A job or an element in brief, which is several times as quick to list as its `JobStatus`.

    A field that `JobStatus` or else `JobSpec` has means the same here. Defaults are left out.
    """

    id: str
    name: str
    user: str
    queue: str
    state: JobState
    per_worker: Amount
    submitted_at: float
    as_of: float
    index: int | None = None
    # Set if it stands for all of these elements, which are alike and of which it is the first.
    indices: str | None = None
    array_limit: int | None = None  # the most elements of its array that run at once

    command: tuple[str, ...] | None = None
    directory: str | None = None
    annotations: dict[str, str] = {}
    is_batch: bool = False
    has_script: bool = False
    may_requeue: bool = True
    min_workers: int = 1
    nodes: int | None = None
    node_label: str = ""
    whole_nodes: bool = False
    required_nodes: tuple[str, ...] = ()
    excluded_nodes: tuple[str, ...] = ()
    priority: int = 0
    time_limit: float | None = None

    waits: str = ""  # for a queued job, a `reason` as `why` gives it
    held: bool = False
    waits_for: tuple[Dependency, ...] = ()
    unmet: tuple[Dependency, ...] = ()
    needs_one_dependency: bool = False
    begins_at: float | None = None

    started_at: float | None = None
    finished_at: float | None = None
    workers: tuple[Place, ...] = ()  # of its present or last run, unless it is queued again
    is_stopping: bool = False
    cause: Cause | None = None
    cancelled_by: str | None = None
    # How its command ended, or else the worker that made it fail.
    exit_code: int | None = None
    exit_signal: int | None = None
    requeues: int = 0
    past_runs: tuple[PastRun, ...] = ()
    cpu_seconds: float = 0.0
    peak_worker_memory_bytes: int = 0


class Matches(Struct, frozen=True):
    """One page of a search. The first has every unfinished job, and ended ones may need more."""

    matches: list[JobSummary]
    next_page: tuple[int, int] | None = None

    # A page may be megabytes. msgspec's JSON is several times as fast as the codec's, but cannot
    # spell the bytes of a name or a path that are not UTF-8.

    def pack(self) -> bytes:
        try:
            return json.encode(self)
        except UnicodeEncodeError:
            return encode(self)

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        try:
            return json.decode(data, type=cls)
        except DecodeError:
            return decode(data, cls)
