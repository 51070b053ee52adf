"""The state machine's settings and its output: records to store, and orders for node agents."""

from dataclasses import dataclass, field

from msgspec import Struct

from shoal.lifecycle.state import Job, Worker
from shoal.lifecycle.usage import Charge, Meters, Reading
from shoal.records.batch import SignalTarget
from shoal.records.jobs import Event, Exit, Mode, WorkerId
from shoal.scheduler import Scheduler


@dataclass(frozen=True)
class Settings:
    """Timeouts and options of the job state machine. Times are in seconds."""

    grace: float = 15.0  # from the notice to SIGKILL, for a job that has no grace of its own
    straggler_patience: float = 30.0  # wait for all workers that started together to be ready
    # How long a job below its minimum size waits for workers before it is requeued.
    vacancy_patience: float = 60.0
    allocates_externally: bool = False  # a worker starts only after `allocation_confirmed`
    keeps_ended_jobs: bool = True  # False if the controller ends with its job


class StartWorker(Struct, frozen=True):
    """An order to a node's agent to start a worker."""

    node: str
    worker: WorkerId


class AdoptWorker(Struct, frozen=True):
    """An order to a node's agent to report on a worker that should already be running."""

    node: str
    worker: WorkerId


class StopWorker(Struct, frozen=True):
    """An order to a node's agent to send a worker SIGTERM at `term_at` and SIGKILL at `kill_at`."""

    node: str
    worker: WorkerId
    term_at: float
    kill_at: float
    notice_signal: int | None = None  # for its main process, at once


class SignalWorker(Struct, frozen=True):
    """An order to a node's agent to send a signal to some of a worker's processes."""

    node: str
    worker: WorkerId
    number: int
    target: SignalTarget = SignalTarget.MAIN


class WarnWorker(Struct, frozen=True):
    """An order to a node's agent to add a line to a worker's output."""

    node: str
    worker: WorkerId
    text: str


Action = StartWorker | AdoptWorker | StopWorker | SignalWorker | WarnWorker


@dataclass
class Effects:
    """The output of the state machine: changed records, new events, and orders (`actions`).

    Store the records and events first, and only then carry out the actions.
    """

    jobs: dict[str, Job] = field(default_factory=dict)
    workers: dict[tuple[str, int], Worker] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    actions: list[Action] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)
    charges: list[Charge] = field(default_factory=list)

    def extend(self, later: "Effects") -> None:
        self.jobs |= later.jobs
        self.workers |= later.workers
        self.events += later.events
        self.actions += later.actions
        self.readings += later.readings
        self.charges += later.charges


@dataclass
class Transition:
    """The context of a job's state changes: the time, the scheduler and the effects so far."""

    scheduler: Scheduler
    settings: Settings
    now: float = 0.0
    effects: Effects = field(default_factory=Effects)
    unsettled: dict[str, Job] = field(default_factory=dict)
    meters: Meters = field(default_factory=Meters)

    def grace_of(self, job: Job) -> float:
        """Return the seconds that a job's workers get from the notice to SIGKILL."""
        return self.scheduler.grace_of(job.request, self.settings.grace)

    def touch(self, job: Job, worker: Worker | None = None) -> None:
        """Mark a job, and `worker` if given, as changed: to be stored and examined again."""
        self.effects.jobs[job.id] = self.unsettled[job.id] = job
        if worker is not None:
            self.effects.workers[job.id, worker.slot] = worker

    def record(
        self,
        job: Job,
        kind: str,
        reason: str = "",
        worker: Worker | None = None,
        ending: Exit | None = None,
    ) -> None:
        """Append an event to the job's history, and mark the job as changed."""
        self.touch(job, worker)
        job.events += 1
        has_generations = job.group.generation or job.spec.mode is Mode.ELASTIC
        self.effects.events.append(
            Event(
                seq=job.events,
                time=self.now,
                type=kind,
                job=job.id,
                worker=worker.slot if worker else None,
                attempt=worker.attempt if worker else None,
                generation=job.group.generation if has_generations else None,
                node=worker.node if worker else None,
                pid=worker.pid if worker else None,
                exit_code=ending.code if ending else None,
                signal=ending.signal if ending else None,
                reason=reason or None,
            )
        )
