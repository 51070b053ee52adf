"""What clients learn from the controller."""

from typing import Protocol

from msgspec import Struct

from shoal.protocol.messages import LogExtent, LogPosition
from shoal.records.jobs import (
    Event,
    Failure,
    JobSpec,
    JobState,
    Mode,
    Progress,
    WorkerId,
    WorkerState,
)


class WorkerStatus(Struct, frozen=True, kw_only=True):
    worker: int
    node: str
    pid: int | None
    state: WorkerState
    attempt: int
    failures: int


class JobStatus(Struct, frozen=True, kw_only=True):
    id: str
    name: str
    user: str
    queue: str
    state: JobState
    reason: str
    mode: Mode
    min_workers: int
    max_workers: int
    submitted_at: float
    started_at: float | None
    finished_at: float | None
    workers: list[WorkerStatus]
    failure: Failure | None
    progress: Progress | None


class Output(Struct, frozen=True):
    extent: LogExtent
    data: bytes


class News(Struct, frozen=True, kw_only=True):
    """What a job has done since a client last asked."""

    events: list[Event]
    output: list[Output]
    unreadable: list[WorkerId]  # their nodes are gone
    state: JobState  # as of the last of the events
    progress: Progress | None


class Jobs(Protocol):
    """A controller as a client sees it, be it in the same process or across a network."""

    def submit(self, spec: JobSpec) -> str: ...

    def status(self, job: str) -> JobStatus: ...

    def cancel(self, job: str, grace: float | None = None) -> None: ...

    def watch(self, job: str, after: int, logs: list[LogPosition], wait: float) -> News:
        """Events past `after` and output past `logs`, waiting up to `wait` seconds for any."""
