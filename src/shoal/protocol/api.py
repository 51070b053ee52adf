"""What clients and the controller tell each other. Times are Unix seconds, and sizes bytes."""

import itertools
from collections.abc import Sequence
from typing import IO, Annotated, Literal, Protocol, Self

from msgspec import Meta, Struct
from msgspec.structs import replace

from shoal.errors import (
    ConfigError,
    Forbidden,
    InvalidArgument,
    JobRejected,
    NotFound,
    ShoalError,
    Unauthenticated,
    Unavailable,
)
from shoal.protocol.codec import decode, encode
from shoal.protocol.messages import LogExtent, LogPosition
from shoal.records.jobs import (
    MAX_WORKERS,
    Event,
    Failure,
    JobSpec,
    JobState,
    Mode,
    Progress,
    Size,
    WorkerId,
    WorkerState,
)
from shoal.records.scheduling import QueueStatus, Reservation, Why
from shoal.resources import Resources

PREFIX = "/api/v1"
PAGE_SIZE = 1000
LONGEST_WAIT = 20.0
LATEST_TIME = 1e11
MAX_COUNT = (1 << 63) - 1  # SQLite's largest integer

STATUS_CODES: dict[type[ShoalError], int] = {
    InvalidArgument: 400,
    Unauthenticated: 401,
    Forbidden: 403,
    NotFound: 404,
    ConfigError: 409,
    JobRejected: 422,
    Unavailable: 503,
}


class Refusal(Struct, frozen=True):
    error: str


class Amount(Struct, frozen=True):
    cpus: float
    memory: int
    gpus: int

    @classmethod
    def of(cls, resources: Resources) -> Self:
        return cls(resources.cpus, resources.memory, resources.gpus)

    def __str__(self) -> str:
        return str(Resources.of(self.cpus, self.memory, self.gpus))


class Leaving(Struct, frozen=True):
    """The worker has been told to stop. It is a victim of preemption if `for_job` is set."""

    reason: str
    for_job: str | None
    kill_at: float


class WorkerStatus(Struct, frozen=True, kw_only=True):
    worker: int
    node: str
    pid: int | None
    state: WorkerState
    attempt: int
    starts: int
    failures: int
    gpus: tuple[str, ...]
    leaving: Leaving | None


class JobStatus(Struct, frozen=True, kw_only=True):
    """Only the job's owner and admins are told its command and its failure's output."""

    id: str
    name: str
    user: str
    queue: str
    state: JobState
    reason: str
    command: tuple[str, ...] | None
    mode: Mode
    min_workers: int
    max_workers: int
    per_worker: Amount
    node_label: str
    priority: int
    time_limit: float | None
    submitted_at: float
    started_at: float | None
    finished_at: float | None
    workers: list[WorkerStatus]
    worker_seconds: float  # for which its workers have held room, all starts together
    reservations: list[Reservation]
    failure: Failure | None
    progress: Progress | None
    rounds_repeated: int
    workers_over_time: list[Size]  # the latest changes


class JobFilter(Struct, frozen=True, kw_only=True):
    user: str | None = None
    queue: str | None = None  # or any below it
    state: JobState | None = None

    def takes(self, user: str, queue: str, state: JobState) -> bool:
        in_queue = self.queue is None or f"{queue}.".startswith(f"{self.queue}.")
        return in_queue and self.user in (None, user) and self.state in (None, state)


class NodeStatus(Struct, frozen=True, kw_only=True):
    name: str
    state: Literal["up", "lost"]
    draining: bool
    label: str
    pid: int | None  # the agent's
    address: str
    capacity: Amount
    held: Amount
    held_by_others: Amount  # by other programs on the same Ray


class QueueShare(Struct, frozen=True, kw_only=True):
    """A queue on the nodes with one label. The shares are fractions of those nodes."""

    name: str
    label: str
    is_leaf: bool
    stopped: bool
    guaranteed: float
    maximum: float
    used: float
    held: Amount
    wanted: Amount
    running_jobs: int
    waiting_jobs: int

    @classmethod
    def of(cls, queue: QueueStatus) -> Self:
        facts = {name: getattr(queue, name) for name in cls.__struct_fields__}
        facts.update(held=Amount.of(queue.held), wanted=Amount.of(queue.wanted))
        return cls(**facts)


class Usage(Struct, frozen=True):
    """The room that was held, whether or not it was kept busy."""

    user: str
    queue: str
    cpu_hours: float
    gpu_hours: float


class UserStatus(Struct, frozen=True):
    name: str
    tokens: int
    is_admin: bool


class Watch(Struct, frozen=True):
    """Asks for the events past `after` and the output past `logs`."""

    after: Annotated[int, Meta(ge=0, le=MAX_COUNT)] = 0
    logs: Annotated[list[LogPosition], Meta(max_length=4 * MAX_WORKERS)] = []
    wait: Annotated[float, Meta(ge=0, le=LONGEST_WAIT)] = 0.0


class Output(Struct, frozen=True, omit_defaults=True):
    extent: LogExtent
    data: bytes = b""


def split_output(extents: Sequence[LogExtent], joined: bytes) -> list[Output]:
    ends = itertools.accumulate(extent.length for extent in extents)
    return [Output(x, joined[end - x.length : end]) for x, end in zip(extents, ends, strict=True)]


class News(Struct, frozen=True, kw_only=True):
    """What a job has done since a client last asked."""

    events: list[Event]
    output: list[Output]
    unreadable: list[WorkerId]  # their nodes are gone
    state: JobState  # as of the last of the events
    progress: Progress | None

    def pack(self) -> bytes:
        """A line of JSON and then the output's bytes, since base64 would cost most of the time."""
        head = replace(self, output=[Output(output.extent) for output in self.output])
        return b"".join([encode(head), b"\n", *(output.data for output in self.output)])

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        line, _, joined = data.partition(b"\n")
        head = decode(line, cls)
        return replace(head, output=split_output([part.extent for part in head.output], joined))


class Jobs(Protocol):
    """A controller as a client sees it, be it in the same process or across a network."""

    def upload(self, archive: IO[bytes]) -> str:
        """Returns what a job's `bundle` is to be."""

    def submit(self, spec: JobSpec) -> str: ...

    def status(self, job: str) -> JobStatus: ...

    def why(self, job: str) -> Why: ...

    def cancel(self, job: str, grace: float | None = None) -> None: ...

    def watch(self, job: str, after: int, logs: list[LogPosition], wait: float) -> News:
        """Events past `after` and output past `logs`, waiting up to `wait` seconds for any."""
