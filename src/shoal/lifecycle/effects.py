"""What the lifecycle asks of the world. Store the changes first, and only then act."""

from dataclasses import dataclass, field

from msgspec import Struct

from shoal.lifecycle.state import Job, Worker
from shoal.lifecycle.usage import Charge, Meters, Reading
from shoal.records.jobs import Event, Exit, Mode, WorkerId
from shoal.scheduler import Scheduler


@dataclass(frozen=True)
class Settings:
    """Times are in seconds."""

    grace: float = 15.0  # from SIGTERM to SIGKILL
    straggler_patience: float = 30.0  # for workers that started together to reach a call
    vacancy_patience: float = 60.0  # for replacements, before a job below its minimum gives way
    allocates_externally: bool = False  # a worker starts only after `allocation_confirmed`


class StartWorker(Struct, frozen=True):
    node: str
    worker: WorkerId


class AdoptWorker(Struct, frozen=True):
    """Ask for a report on a worker that is believed to have been started."""

    node: str
    worker: WorkerId


class StopWorker(Struct, frozen=True):
    node: str
    worker: WorkerId
    term_at: float
    kill_at: float


Action = StartWorker | AdoptWorker | StopWorker


@dataclass
class Effects:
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
    """What a transition may read and write besides its job."""

    scheduler: Scheduler
    settings: Settings
    now: float = 0.0
    effects: Effects = field(default_factory=Effects)
    unsettled: dict[str, Job] = field(default_factory=dict)
    meters: Meters = field(default_factory=Meters)

    def touch(self, job: Job, worker: Worker | None = None) -> None:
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
