"""The request and response types of the controller's HTTP API.

Times are Unix seconds, and sizes are bytes.
"""

import itertools
from collections.abc import Iterator, Sequence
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
from shoal.records.batch import Cause, PastRun
from shoal.records.dependencies import Dependency
from shoal.records.jobs import (
    MAX_WORKERS,
    Event,
    Failure,
    JobSpec,
    JobState,
    Mode,
    OnTimeLimit,
    Progress,
    Size,
    WorkerId,
    WorkerState,
)
from shoal.records.limits import NodeLimits
from shoal.records.metrics import Value
from shoal.records.scheduling import QueueStatus, Reservation, Why
from shoal.records.stalls import Stall
from shoal.resources import Resources

PREFIX = "/api/v1"
WARNING_HEADER = "Shoal-Warning"  # on every response, while something is wrong with the controller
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
    """The body of an error response."""

    error: str


class Amount(Struct, frozen=True):
    """An amount of resources: CPUs, bytes of memory, and GPUs."""

    cpus: float
    memory: int
    gpus: int

    @classmethod
    def of(cls, resources: Resources) -> Self:
        return cls(resources.cpus, resources.memory, resources.gpus)

    def __str__(self) -> str:
        return str(Resources.of(self.cpus, self.memory, self.gpus))


class Leaving(Struct, frozen=True):
    """Why a worker has been told to stop, and when it will be killed.

    It is a victim of preemption if `for_job` is set. With `has_notice`, it calls `should_stop()`,
    and has been given notice.
    """

    reason: str
    for_job: str | None
    kill_at: float
    has_notice: bool = False


class GpuUsage(Struct, frozen=True):
    """A GPU's present use as NVML gives it, or None where it does not, and who holds the GPU.

    `busy` is the fraction of the time in which it runs a kernel.
    """

    name: str
    busy: float | None = None
    memory_bytes: int | None = None
    total_memory_bytes: int | None = None
    job: str | None = None
    worker: int | None = None


class JobUsage(Struct, frozen=True, kw_only=True):
    """What a job has really used, over all of its workers and attempts.

    The figures for GPUs are None unless NVML has measured some.
    """

    cpu_seconds: float = 0.0
    peak_memory_bytes: int = 0  # of its workers together
    peak_worker_memory_bytes: int = 0
    memory_bytes: int = 0  # at present
    gpu_busy_seconds: float | None = None
    gpu_busy: float | None = None  # the mean fraction of the time
    peak_gpu_memory_bytes: int | None = None  # of one GPU
    gpus: tuple[GpuUsage, ...] = ()  # those that it holds at present


class UsagePoint(Struct, frozen=True, kw_only=True):
    """A job's use in the period that ends at `time`: its mean busy CPUs and GPUs, and its peaks."""

    time: float
    cpus: float
    gpus: float
    memory_bytes: int
    gpu_memory_bytes: int


class WorkerStatus(Struct, frozen=True, kw_only=True):
    """The status of one worker of a job."""

    worker: int
    node: str
    pid: int | None
    state: WorkerState
    attempt: int
    starts: int
    failures: int
    gpus: tuple[str, ...]
    leaving: Leaving | None
    whole_node: Amount | None = None  # what it holds in place of `per_worker`, if it has one


class ArrayStatus(Struct, frozen=True, kw_only=True):
    """An array's `indices`, as `--array` gave them, and how many elements are in each state."""

    indices: str
    size: int
    limit: int | None  # the most that run at once
    counts: dict[JobState, int]
    first_failed: str | None = None  # the id of the element that the array's `failure` is of


class Element(Struct, frozen=True):
    """One element of an array, in brief."""

    id: str
    index: int
    state: JobState


class JobStatus(Struct, frozen=True, kw_only=True):
    """The status of a job and its workers.

    Only the job's owner and admins are told its command, its failure's output, and any part of a
    reason or a default name that may quote them.
    """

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
    started_at: float | None  # of its present run, or its last if it has ended
    finished_at: float | None
    workers: list[WorkerStatus]
    worker_seconds: float  # how long its workers have held resources, over all attempts
    reservations: list[Reservation]
    failure: Failure | None
    progress: Progress | None
    rounds_repeated: int
    workers_over_time: list[Size]  # the latest changes
    stall: Stall | None = None
    as_of: float | None = None  # the controller's Unix time at this status, until the job ends
    on_time_limit: OnTimeLimit = OnTimeLimit.FAIL
    grace: float | None = None  # its own, as far as its queue allows; None for the cluster's
    notice_signal: int | None = None
    nodes: int | None = None  # that its workers must be spread evenly over
    resume: str | None = None  # the job from whose checkpoints it started
    array: ArrayStatus | None = None  # set for an array, and not for its elements
    elements: list[Element] | None = None  # an array's, except in a list of jobs
    index: int | None = None  # an element's
    held: bool = False  # it does not start, or start again, until it is released
    waits_for: tuple[Dependency, ...] = ()  # its dependencies that are not yet met
    unmet: tuple[Dependency, ...] = ()  # those that can no longer be met
    begins_at: float | None = None  # it does not start sooner
    is_batch: bool = False
    annotations: dict[str, str] = {}  # for other users, only those whose keys start with "public."
    directory: str | None = None  # for the owner and admins
    may_requeue: bool = True
    requeues: int = 0  # how often it has been queued again
    past_runs: tuple[PastRun, ...] = ()  # the latest of the runs that ended so
    is_stopping: bool = False  # its run is over, and its workers are being stopped
    cause: Cause | None = None  # of its failure, or of the stop that is under way
    cancelled_by: str | None = None
    # How a batch job's command ended in its present run.
    exit_code: int | None = None
    exit_signal: int | None = None
    usage: JobUsage = JobUsage()
    metrics: dict[str, Value] = {}  # the latest value of each logged name, for the owner and admins
    idle_cancel_at: float | None = None  # it has been warned, and is cancelled then if still idle
    first_started_at: float | None = None  # it stays when the job is queued again
    running_seconds: float = 0.0  # of all its runs, without the waits between them


class Rerun(Struct, frozen=True, kw_only=True):
    """A request to submit a job again, with what is not kept of it. The fields are `JobSpec`'s."""

    failed: bool = False  # only an array's failed elements
    environment: dict[str, str] = {}
    explicit_variables: tuple[str, ...] = ()
    bundle: str | None = None


class Resubmitted(Struct, frozen=True):
    """The id of a job that was submitted again, and what it lacks of the first."""

    job: str
    warnings: list[str]


class JobFilter(Struct, frozen=True, kw_only=True):
    """The conditions by which a list of jobs is filtered. None matches any value."""

    user: str | None = None
    queue: str | None = None  # or any below it
    state: JobState | None = None

    def matches(self, user: str, queue: str, state: JobState) -> bool:
        in_queue = self.queue is None or f"{queue}.".startswith(f"{self.queue}.")
        return in_queue and self.user in (None, user) and self.state in (None, state)


class NodeStatus(Struct, frozen=True, kw_only=True):
    """The status of a node: its state, its capacity and the resources in use."""

    name: str
    state: Literal["up", "lost"]
    draining: bool
    label: str
    pid: int | None  # the agent's
    address: str
    capacity: Amount
    held: Amount
    held_by_others: Amount  # by other programs on the same Ray
    limits: NodeLimits = NodeLimits()
    gpus: tuple[GpuUsage, ...] = ()
    drained: bool = False  # it is `draining`, and no worker is left on it
    drain_reason: str = ""  # what the admin who drained it gave


class QueueShare(Struct, frozen=True, kw_only=True):
    """A queue's limits and usage in one node partition, that is, on the nodes with one label.

    `guaranteed`, `maximum` and `used` are fractions of the partition. The share of the nodes
    without a label has, in `labelled`, the same queue's share of each label that it may use.
    Of the `waiting_jobs`, the `ineligible_jobs` ask for nothing yet, and are not in `wanted`.
    """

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
    labelled: tuple["QueueShare", ...] = ()
    ineligible_jobs: int = 0

    @classmethod
    def of(cls, queue: QueueStatus) -> Self:
        names = set(cls.__struct_fields__) - {"labelled"}
        fields = {name: getattr(queue, name) for name in names}
        fields.update(held=Amount.of(queue.held), wanted=Amount.of(queue.wanted))
        return cls(**fields)


class Usage(Struct, frozen=True):
    """The CPU and GPU hours allocated to one user in one queue, whether busy or idle."""

    user: str
    queue: str
    cpu_hours: float
    gpu_hours: float


class UserStatus(Struct, frozen=True):
    """A user, with the number of their access tokens."""

    name: str
    tokens: int
    is_admin: bool


class Watch(Struct, frozen=True):
    """A long-poll request for a job's events past number `after`, and its output past `logs`."""

    after: Annotated[int, Meta(ge=0, le=MAX_COUNT)] = 0
    logs: Annotated[list[LogPosition], Meta(max_length=4 * MAX_WORKERS)] = []
    wait: Annotated[float, Meta(ge=0, le=LONGEST_WAIT)] = 0.0


class Output(Struct, frozen=True, omit_defaults=True):
    """A range of one worker's log, with its bytes."""

    extent: LogExtent
    data: bytes = b""


def split_output(extents: Sequence[LogExtent], joined: bytes) -> list[Output]:
    """Split the concatenated bytes of several log ranges into one `Output` for each."""
    ends = itertools.accumulate(extent.length for extent in extents)
    return [Output(x, joined[end - x.length : end]) for x, end in zip(extents, ends, strict=True)]


class News(Struct, frozen=True, kw_only=True):
    """The reply to a long poll: a job's new events and output, its state and its progress."""

    events: list[Event]
    output: list[Output]
    unreadable: list[WorkerId]  # their nodes are gone
    state: JobState  # as of the last of the events
    progress: Progress | None

    def pack(self) -> bytes:
        """Encode the reply as a line of JSON and then the raw output, since base64 is slow."""
        head = replace(self, output=[Output(output.extent) for output in self.output])
        return b"".join([encode(head), b"\n", *(output.data for output in self.output)])

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        line, _, joined = data.partition(b"\n")
        head = decode(line, cls)
        return replace(head, output=split_output([part.extent for part in head.output], joined))


class Jobs(Protocol):
    """A client's interface to a controller, in the same process or across a network."""

    def upload(self, archive: IO[bytes]) -> str:
        """Upload a tar archive of code, and return the value to give as a job's `bundle`."""

    def submit(self, spec: JobSpec) -> str: ...

    def status(self, job: str) -> JobStatus: ...

    def elements(self, job: str, skip: int) -> list[JobStatus]:
        """Return one page of an array's elements, after the first `skip`."""

    def why(self, job: str) -> Why: ...

    def cancel(self, job: str, grace: float | None = None) -> None: ...

    def send_signal(self, job: str, number: int) -> None: ...

    def watch(self, job: str, after: int, logs: list[LogPosition], wait: float) -> News:
        """Return a job's events past number `after`, and its output past `logs`.

        If there are none, wait up to `wait` seconds for some.
        """


def all_elements(jobs: Jobs, array: str) -> Iterator[JobStatus]:
    """Yield an array's elements in order. Each page is asked for only when it is reached."""
    for skip in itertools.count(0, PAGE_SIZE):
        yield from (page := jobs.elements(array, skip))
        if len(page) < PAGE_SIZE:
            return
