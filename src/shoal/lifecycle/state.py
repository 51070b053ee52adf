"""All that is remembered of a job. The controller stores these records as they are."""

import heapq
from enum import StrEnum
from operator import attrgetter

from msgspec import Struct, field

from shoal.records.jobs import Failure, JobSpec, JobState, Progress, Size, WorkerId, WorkerState
from shoal.records.membership import Commit, Member, Presence
from shoal.scheduler import Allocation, Request

_WITH_PROCESS = frozenset([WorkerState.STARTING, WorkerState.RUNNING])
_PENDING = WorkerState.PENDING  # Python 3.11 is slow to find an enum's members
_LIVE = _WITH_PROCESS | {_PENDING}
_STATE = attrgetter("state")


class Stopping(Struct, frozen=True):
    """An order to stop. `outcome` is what the worker is recorded as, however it then ends."""

    outcome: WorkerState
    reason: str
    term_at: float
    kill_at: float
    gently: bool = False  # it was asked to leave by itself
    for_job: str | None = None  # the job that it makes room for


class Worker(Struct, kw_only=True, omit_defaults=True):
    """A slot of a job, and its latest start."""

    slot: int
    state: WorkerState
    node: str
    starts: int = 0
    moves: dict[int, str] = {}  # the node from each attempt on, since logs stay where they are
    failures: int = 0
    quick_failures: int = 0  # in a row, each soon after its start
    allocation: Allocation | None = None
    booked_gpus: tuple[str, ...] | None = None  # set once its room is booked, if it must be
    start_at: float = 0.0
    pid: int | None = None
    stopping: Stopping | None = None
    presence: Presence = Presence()
    late: bool = False  # it came to a job already under way, so nobody waits for it
    admitted: bool = False  # to a generation of the current call

    @property
    def attempt(self) -> int:
        return self.starts if self.state is _PENDING or not self.starts else self.starts - 1

    def node_of(self, attempt: int) -> str:
        return self.moves[max(first for first in self.moves if first <= attempt)]

    @property
    def gpus(self) -> tuple[int | str, ...]:
        """Numbers count among the node's GPUs. Strings are the devices that a booking named."""
        return self.booked_gpus or (self.allocation.gpus if self.allocation else ())

    @property
    def has_process(self) -> bool:
        return self.state in _WITH_PROCESS

    @property
    def is_live(self) -> bool:
        return self.state in _LIVE

    @property
    def is_staying(self) -> bool:
        return self.stopping is None and self.state in _LIVE


class Group(Struct, kw_only=True, omit_defaults=True):
    """The controller's part in a job's `iterate` calls."""

    leaders: list[int] = []  # of each committed call
    last_commit: Commit | None = None
    is_open: bool = False  # somebody has entered the first call that is not committed
    generation: int = 0
    members: tuple[Member, ...] = ()
    broken: int = 0
    saved: int | None = None
    gather_until: float | None = None
    stuck_until: float | None = None
    failed_meetings: int = 0  # generations in a row that broke with nobody dead and no round done

    @property
    def call(self) -> int:
        return len(self.leaders)


class Tally(Struct, kw_only=True, omit_defaults=True):
    """`finished` and `begun` are the most rounds known of since `generation` went to work."""

    generation: int = 0
    finished: int = 0
    begun: int = 0
    retried: int = 0  # the round that `generation` began with, if that was a repeat
    repeated: int = 0  # in all of the job's calls
    sizes: list[Size] = []


class Then(StrEnum):
    """What follows once all of a job's workers have stopped."""

    RESTART = "restart"  # in the room that it holds
    REQUEUE = "requeue"
    FAIL = "fail"
    CANCEL = "cancel"


class Teardown(Struct, frozen=True):
    then: Then
    reason: str
    for_job: str | None = None


class Job(Struct, kw_only=True, omit_defaults=True, dict=True):
    spec: JobSpec
    request: Request
    submitted_at: float
    workers: dict[int, Worker] = {}
    state: JobState = JobState.QUEUED
    started_at: float | None = None  # of the current run, from which the time limit counts
    finished_at: float | None = None
    reason: str = ""
    failure: Failure | None = None
    teardown: Teardown | None = None
    short_since: float | None = None  # since when it has held fewer workers than it needs
    port: int | None = None
    events: int = 0
    worker_seconds: float = 0.0  # of the room that it has given back
    group: Group = field(default_factory=Group)
    progress: Progress | None = None
    tally: Tally = field(default_factory=Tally)

    def __post_init__(self) -> None:
        self.id: str = self.request.job
        # Indexes, so that one worker's change costs the same in a job of any size.
        self.holding: dict[int, Worker] = {s: w for s, w in self.workers.items() if w.allocation}
        self.succeeded: int = sum(w.state is WorkerState.SUCCEEDED for w in self.workers.values())
        self.vacated: list[int] = [slot for slot, w in self.workers.items() if self._is_owed(w)]
        heapq.heapify(self.vacated)

    @property
    def vacancies(self) -> int:
        """Slots that hold no room and have yet to run to their end."""
        return len(self.vacated) + self.spec.max_workers - len(self.workers)

    @property
    def needed(self) -> int:
        """How many workers it takes to go on."""
        return max(1, self.spec.min_workers - self.succeeded)

    @property
    def deadline(self) -> float | None:
        """When the current run reaches its time limit."""
        limit = self.request.time_limit
        return None if limit is None or self.started_at is None else self.started_at + limit

    @property
    def is_ending(self) -> bool:
        return self.teardown is not None and self.teardown.then in (Then.FAIL, Then.CANCEL)

    def pending(self) -> list[Worker]:
        return [worker for worker in self.holding.values() if worker.state is _PENDING]

    def has_live_workers(self) -> bool:
        return not _LIVE.isdisjoint(map(_STATE, self.holding.values()))

    def id_of(self, worker: Worker) -> WorkerId:
        return WorkerId(self.id, worker.slot, worker.attempt)

    def vacate(self, worker: Worker) -> None:
        worker.allocation = worker.booked_gpus = None
        del self.holding[worker.slot]
        if self._is_owed(worker):
            heapq.heappush(self.vacated, worker.slot)

    def _is_owed(self, worker: Worker) -> bool:
        out_of_restarts = worker.failures > self.spec.max_restarts
        return not (worker.allocation or worker.state is WorkerState.SUCCEEDED or out_of_restarts)
