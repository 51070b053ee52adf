"""The state of a job and its workers. The controller stores these records in its database."""

import heapq
import math
import re
from enum import StrEnum
from operator import attrgetter

from msgspec import Struct, field

from shoal.records.batch import Cause, PastRun
from shoal.records.control import Changes
from shoal.records.dependencies import Dependency
from shoal.records.jobs import (
    Exit,
    Failure,
    JobSpec,
    JobState,
    Progress,
    Size,
    WorkerId,
    WorkerState,
)
from shoal.records.measured import NO_USE, Use, UsePoint, WorkerReading
from shoal.records.membership import Commit, Member, Presence
from shoal.records.stalls import Stall
from shoal.scheduler import Allocation, Request, Turn

_WITH_PROCESS = frozenset([WorkerState.STARTING, WorkerState.RUNNING])
_PENDING = WorkerState.PENDING  # Python 3.11 is slow to find an enum's members
_LIVE = _WITH_PROCESS | {_PENDING}
_STATE = attrgetter("state")
_CANCELLED_BY = re.compile(r"cancelled by ([\w.@+-]+)")


# Field names are spelt out so that renaming an attribute cannot change the job database.


class Stopping(Struct, frozen=True):
    """A stop that is under way for a worker, with the times of its SIGTERM and SIGKILL.

    `outcome` is the state that the worker is recorded in, however its process then ends.
    """

    outcome: WorkerState = field(name="outcome")
    reason: str = field(name="reason")
    term_at: float = field(name="term_at")
    kill_at: float = field(name="kill_at")
    gently: bool = field(name="gently", default=False)  # asked to leave between iterations
    for_job: str | None = field(name="for_job", default=None)  # the job that preempted it
    noticed_at: float | None = field(name="noticed_at", default=None)  # when it was given notice
    notice_signal: int | None = field(name="notice_signal", default=None)


class LastStart(StrEnum):
    """What is known of a worker's last start, which decides whether it need start again."""

    GIVEN_UP = "given_up"  # with its lost node, where it may yet finish
    SUCCEEDED = "succeeded"


class Worker(Struct, kw_only=True, omit_defaults=True):
    """One slot of a job (a rank, in a gang), and the state of its latest attempt."""

    slot: int = field(name="slot")
    state: WorkerState = field(name="state")
    node: str = field(name="node")
    starts: int = field(name="starts", default=0)
    # The first attempt on each new node, and that node. Logs stay where they were written.
    moves: dict[int, str] = field(name="moves", default_factory=dict)
    failures: int = field(name="failures", default=0)
    # Consecutive failures, each soon after the start.
    quick_failures: int = field(name="quick_failures", default=0)
    allocation: Allocation | None = field(name="allocation", default=None)
    # Set once the external allocator, if there is one, has granted the resources.
    external_gpus: tuple[str, ...] | None = field(name="booked_gpus", default=None)
    start_at: float = field(name="start_at", default=0.0)
    pid: int | None = field(name="pid", default=None)
    stopping: Stopping | None = field(name="stopping", default=None)
    presence: Presence = field(name="presence", default=Presence())
    # It joined a job that was already running, so the other workers do not wait for it.
    late: bool = field(name="late", default=False)
    admitted: bool = field(name="admitted", default=False)  # to a generation of the current call
    last_start: LastStart | None = field(name="last_start", default=None)
    # Its running attempt has called `should_stop()` or `requeue()`.
    heeds_notice: bool = field(name="heeds_notice", default=False)
    # The call of `should_stop()` from which on it returns True, once that is agreed.
    stop_at_call: int | None = field(name="stop_at_call", default=None)
    # It has had True from `should_stop()`, or called `requeue()`, so an exit 0 is no success.
    is_unfinished: bool = field(name="is_unfinished", default=False)
    use: Use = field(name="use", default=NO_USE)  # of its running attempt

    @property
    def attempt(self) -> int:
        return self.starts if self.state is _PENDING or not self.starts else self.starts - 1

    def node_of(self, attempt: int) -> str:
        return self.moves[max(first for first in self.moves if first <= attempt)]

    @property
    def gpus(self) -> tuple[int | str, ...]:
        """The worker's GPUs: indexes among its node's, or the device names that Ray granted."""
        return self.external_gpus or (self.allocation.gpus if self.allocation else ())

    @property
    def has_process(self) -> bool:
        return self.state in _WITH_PROCESS

    @property
    def is_live(self) -> bool:
        return self.state in _LIVE

    @property
    def is_staying(self) -> bool:
        return self.stopping is None and self.state in _LIVE


class Activity(Struct):
    """How long a running worker has been idle. Later readings are compared with `mark`."""

    mark: WorkerReading
    active_at: float  # its age when it last did something
    idle_for: float = 0.0


class IdleWarning(Struct, frozen=True):
    """The warning that a job is cancelled once it has been idle for `limit` seconds."""

    limit: float
    cancel_at: float  # when that is expected
    text: str


class MembershipState(Struct, kw_only=True, omit_defaults=True):
    """The controller's record of which workers train together in a job.

    Each `iterate` or `train` in the job's script is a *call*, which is *committed* once its result
    is stored. A *generation* is one numbered list of a call's workers.
    """

    leaders: list[int] = field(name="leaders", default_factory=list)  # of each committed call
    last_commit: Commit | None = field(name="last_commit", default=None)
    # Some worker has entered the first call that is not committed.
    is_open: bool = field(name="is_open", default=False)
    generation: int = field(name="generation", default=0)
    members: tuple[Member, ...] = field(name="members", default=())
    # Generations up to this one must be abandoned at once.
    broken: int = field(name="broken", default=0)
    saved: int | None = field(name="saved", default=None)  # iterations in the latest checkpoint
    gather_until: float | None = field(name="gather_until", default=None)
    stuck_until: float | None = field(name="stuck_until", default=None)
    # Consecutive generations that broke with no worker dead and no iteration done.
    failed_syncs: int = field(name="failed_meetings", default=0)

    @property
    def call(self) -> int:
        return len(self.leaders)

    def for_resumed_job(self) -> "MembershipState":
        """Return the state in which a new job goes on from this one's checkpoints.

        Slot 0 leads the committed calls, since the new job may have fewer workers.
        """
        return MembershipState(
            leaders=[0] * self.call,
            generation=self.generation,
            broken=self.generation,
            saved=self.saved,
        )


class RecoveryStats(Struct, kw_only=True, omit_defaults=True):
    """Counters of the training iterations that a job repeated, and its size over time.

    `finished` and `begun` are the highest iteration counts reported since the set of workers
    numbered `generation` began training.
    """

    generation: int = field(name="generation", default=0)
    finished: int = field(name="finished", default=0)
    begun: int = field(name="begun", default=0)
    # The iteration that `generation` began with, if that was a repeat.
    retried: int = field(name="retried", default=0)
    repeated: int = field(name="repeated", default=0)  # in all of the job's calls
    sizes: list[Size] = field(name="sizes", default_factory=list)


class NodeLosses(Struct, frozen=True, omit_defaults=True):
    """The losses of nodes that a job is suspected of causing, since it last made headway."""

    count: int = field(name="count", default=0)
    # Its finished workers, calls and iterations at the last of them.
    headway: tuple[int, int, int] = field(name="headway", default=(0, 0, 0))


class AfterTeardown(StrEnum):
    """What happens to a job once all of its workers have stopped."""

    RESTART = "restart"  # in the allocations that it holds
    REQUEUE = "requeue"
    FAIL = "fail"
    CANCEL = "cancel"
    SUCCEED = "succeed"  # an interactive job whose shell exited 0


class Teardown(Struct, frozen=True):
    """A stop of all of a job's workers that is under way: why, and what follows it."""

    then: AfterTeardown = field(name="then")
    reason: str = field(name="reason")
    for_job: str | None = field(name="for_job", default=None)


class ArrayState(Struct, kw_only=True, omit_defaults=True):
    """How far an array has got in making its elements, and how those have ended.

    A position is an index's place among the array's indices.
    """

    next: int = field(name="next", default=0)  # every element before this position has been made
    early: set[int] = field(name="early", default_factory=set)  # the later positions that have
    ended: dict[JobState, int] = field(name="ended", default_factory=dict)
    first_failed: str | None = field(name="first_failed", default=None)
    # It has been cancelled, so the rest are never made.
    is_dropped: bool = field(name="is_dropped", default=False)


class Job(Struct, kw_only=True, omit_defaults=True, dict=True):
    """A submitted job: its specification, its state and its workers.

    `holding` has the workers that have an allocation, by slot. `vacated` is a heap of the slots
    that lost theirs and need another. Neither is stored.
    """

    spec: JobSpec = field(name="spec")
    request: Request = field(name="request")
    submitted_at: float = field(name="submitted_at")
    workers: dict[int, Worker] = field(name="workers", default_factory=dict)
    state: JobState = field(name="state", default=JobState.QUEUED)
    # The start of the current run, from which the time limit counts.
    started_at: float | None = field(name="started_at", default=None)
    # The start of the run after which it was last requeued.
    last_started_at: float | None = field(name="last_started_at", default=None)
    # Of the runs that have ended: when the first began, and how long they took together.
    first_started_at: float | None = field(name="first_started_at", default=None)
    run_seconds: float = field(name="run_seconds", default=0.0)
    finished_at: float | None = field(name="finished_at", default=None)
    # Nodes that were lost with its processes, and have not come back.
    lost_nodes: list[str] = field(name="lost_nodes", default_factory=list)
    node_losses: NodeLosses = field(name="node_losses", default=NodeLosses())
    # Seconds that its next workers wait, to find out which job brings a node down.
    start_delay: float = field(name="start_delay", default=0.0)
    reason: str = field(name="reason", default="")
    failure: Failure | None = field(name="failure", default=None)
    teardown: Teardown | None = field(name="teardown", default=None)
    # It fails, or has failed, because it reached its time limit.
    timed_out: bool = field(name="timed_out", default=False)
    # Its run ends at its time limit or at its own wish, so it queues behind the jobs that wait.
    gives_way: bool = field(name="gives_way", default=False)
    turn: Turn | None = field(name="turn", default=None)  # set once it has given way
    # Since when it has held fewer workers than it needs.
    short_since: float | None = field(name="short_since", default=None)
    port: int | None = field(name="port", default=None)
    events: int = field(name="events", default=0)
    # The total duration of the allocations that it has released.
    worker_seconds: float = field(name="worker_seconds", default=0.0)
    group: MembershipState = field(name="group", default_factory=MembershipState)
    progress: Progress | None = field(name="progress", default=None)
    recovery_stats: RecoveryStats = field(name="tally", default_factory=RecoveryStats)
    # It does not start until it is released. A run that has begun goes on.
    is_held: bool = field(name="is_held", default=False)
    awaits: tuple[Dependency, ...] = field(name="awaits", default=())  # those not yet met
    # What `shoal update` has changed in `spec`, which is stored only as it was submitted.
    changes: Changes | None = field(name="changes", default=None)
    array: ArrayState | None = field(name="array", default=None)  # None for its elements too
    # It was given `--env`, which its spec forgets when it ends.
    had_variables: bool = field(name="had_variables", default=False)
    not_before: float | None = field(name="not_before", default=None)  # until that time has come
    unmet: tuple[Dependency, ...] = field(name="unmet", default=())  # those that can never be met
    requeues: int = field(name="requeues", default=0)
    past_runs: tuple[PastRun, ...] = field(name="past_runs", default=())  # the latest ones
    # These three are of its present run, or its last if it has ended.
    cause: Cause | None = field(name="cause", default=None)
    exit: Exit | None = field(name="exit", default=None)  # of a batch job's command
    had_limit_signal: bool = field(name="had_limit_signal", default=False)
    use: Use = field(name="use", default=NO_USE)  # of the attempts or elements that have ended
    peak_memory: int = field(name="peak_memory", default=0)  # of all its workers at once
    history: list[UsePoint] = field(name="history", default_factory=list)
    history_halvings: int = field(name="history_halvings", default=0)

    def __post_init__(self) -> None:
        self.id: str = self.request.job
        if self.changes is not None:
            self.spec = self.changes.applied_to(self.spec)
        self.stall: Stall | None = None  # not stored: the workers report it again
        self.is_throttled: bool = False  # not stored: its array runs as many as it may
        # Not stored either: the nodes measure the running workers again. These are by slot.
        self.readings: dict[int, WorkerReading] = {}
        self.activity: dict[int, Activity] = {}
        self.reviewed_at: float = -math.inf
        self.idle_warning: IdleWarning | None = None
        # Indexes, so that one worker's change costs the same in a job of any size.
        self.holding: dict[int, Worker] = {s: w for s, w in self.workers.items() if w.allocation}
        self.succeeded: int = sum(w.state is WorkerState.SUCCEEDED for w in self.workers.values())
        self.vacated: list[int] = [
            slot for slot, w in self.workers.items() if self._needs_allocation(w)
        ]
        heapq.heapify(self.vacated)

    @property
    def vacancies(self) -> int:
        """The number of slots that have no allocation and have yet to run to their end."""
        return len(self.vacated) + self.spec.max_workers - len(self.workers)

    @property
    def is_kept_back(self) -> bool:
        """Whether a hold, a dependency or a begin time keeps the job from starting."""
        return bool(self.is_held or self.awaits or self.unmet or self.not_before is not None)

    @property
    def is_eligible(self) -> bool:
        """Whether the job may ask for resources. If not, it reserves nothing and blocks nobody."""
        return not (self.is_kept_back or self.is_throttled) or self.state is not JobState.QUEUED

    @property
    def is_element(self) -> bool:
        """Whether this is an element of an array, whose spec it shares."""
        return self.spec.array is not None and self.array is None

    @property
    def needed(self) -> int:
        """The fewest workers with which the job can continue."""
        return max(1, self.spec.min_workers - self.succeeded)

    @property
    def deadline(self) -> float | None:
        """The time at which the job's current run reaches its time limit, if it has one."""
        limit = self.request.time_limit
        return None if limit is None or self.started_at is None else self.started_at + limit

    @property
    def is_ending(self) -> bool:
        """Whether the job is being stopped for good."""
        return self.teardown is not None and self.teardown.then in (
            AfterTeardown.FAIL,
            AfterTeardown.CANCEL,
            AfterTeardown.SUCCEED,
        )

    @property
    def cancelled_by(self) -> str | None:
        """The user who cancelled the job, if one has."""
        named = _CANCELLED_BY.match(self.teardown.reason if self.teardown else self.reason)
        return named[1] if named else None

    @property
    def is_resumable(self) -> bool:
        """Whether the job failed at its time limit with a checkpoint, which is then kept."""
        return self.timed_out and (self.group.saved is not None or self.group.call > 0)

    @property
    def heeds_notice(self) -> bool:
        """Whether some live worker has called `should_stop()`, or the job has a notice signal."""
        return self.spec.notice_signal is not None or any(
            worker.heeds_notice for worker in self.holding.values()
        )

    def is_heeded_by(self, worker: Worker) -> bool:
        """Whether a notice reaches this worker. A batch job's workers share one command."""
        if self.spec.is_batch:
            return self.heeds_notice
        return worker.heeds_notice or self.spec.notice_signal is not None

    def runs_command(self, worker: Worker) -> bool:
        """Whether a worker runs the job's command, and does not only hold its node for steps."""
        return worker.slot == 0 or not self.spec.is_batch

    def pending(self) -> list[Worker]:
        return [worker for worker in self.holding.values() if worker.state is _PENDING]

    def has_live_workers(self) -> bool:
        return not _LIVE.isdisjoint(map(_STATE, self.holding.values()))

    def id_of(self, worker: Worker) -> WorkerId:
        return WorkerId(self.id, worker.slot, worker.attempt)

    def running_seconds(self, now: float) -> float:
        """Return how long the job has run in all, without its waits in the queue."""
        if self.started_at is None:
            return self.run_seconds
        if self.finished_at is None:
            return self.run_seconds + max(0.0, now - self.started_at)
        # A job that an earlier release stored has no total.
        return self.run_seconds or self.finished_at - self.started_at

    def end_run(self, now: float) -> None:
        """Add the present run, if there is one, to the job's totals."""
        if self.started_at is not None:
            self.run_seconds += max(0.0, now - self.started_at)
            if self.first_started_at is None:
                self.first_started_at = self.started_at

    def end_use(self, worker: Worker, final: Use | None) -> None:
        """Add an attempt that has ended to the job's totals. `final` is its last measurement."""
        self.use += worker.use if final is None else worker.use.merged(final)
        worker.use = NO_USE
        self.readings.pop(worker.slot, None)
        self.activity.pop(worker.slot, None)
        if not self.readings:
            self.idle_warning = None

    def vacate(self, worker: Worker) -> None:
        worker.allocation = worker.external_gpus = None
        del self.holding[worker.slot]
        if self._needs_allocation(worker):
            heapq.heappush(self.vacated, worker.slot)

    def _needs_allocation(self, worker: Worker) -> bool:
        out_of_restarts = worker.failures > self.spec.max_restarts
        return not (worker.allocation or worker.state is WorkerState.SUCCEEDED or out_of_restarts)
