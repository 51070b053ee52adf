"""Records of steps. A step is a numbered set of tasks that run in a job, on a share of it."""

from typing import Annotated

from msgspec import Meta, Struct, field

from shoal.errors import InvalidArgument
from shoal.records.jobs import MAX_NAME_LENGTH, Exit, JobState, WorkerId
from shoal.resources import Resources

MAX_TASKS = 4096
MAX_TASKS_PER_WORKER = 1024
MAX_STEPS_PER_JOB = 40_000
# The number of a step that has no tasks, and only holds an interactive job. It is never listed.
HOLDER = -1


class Share(Struct, frozen=True, kw_only=True):
    """What a step asks of one worker: room for `tasks` tasks, which together use `resources`."""

    tasks: Annotated[int, Meta(ge=1)] = 1
    resources: Resources | None = None  # None asks for all that the worker has
    workers: tuple[int, ...] = ()  # the slots that would do, best first. Empty allows any


class StepSpec(Struct, frozen=True, kw_only=True):
    """A step as asked for. Each of its `shares` is placed on a different worker.

    With `holds_job` it waits for an interactive job to start, and that job ends when it does.
    """

    name: str = ""
    shares: tuple[Share, ...] = ()
    overlaps: bool = False  # it neither waits for other steps' shares nor keeps them waiting
    holds_job: bool = False

    def __post_init__(self) -> None:
        counts = [share.tasks for share in self.shares]
        if not (counts or self.holds_job) or min(counts, default=1) < 1:
            raise InvalidArgument("a step needs a task on each of its workers, and at least one.")
        if sum(counts) > MAX_TASKS or max(counts, default=0) > MAX_TASKS_PER_WORKER:
            raise InvalidArgument(
                f"a step may have {MAX_TASKS} tasks, and {MAX_TASKS_PER_WORKER} in one worker."
            )
        if any(min(share.resources or (0,)) < 0 for share in self.shares):
            raise InvalidArgument("a step's resources cannot be negative.")
        if len(self.name) > MAX_NAME_LENGTH:
            raise InvalidArgument(f"a step's name may have at most {MAX_NAME_LENGTH} characters.")


# Field names are spelt out so that renaming an attribute cannot change the job database.


class Placement(Struct, frozen=True, kw_only=True):
    """A share that was granted. `gpus` are positions in the worker's own list of GPUs."""

    worker: WorkerId = field(name="worker")
    node: str = field(name="node")
    tasks: int = field(name="tasks")
    resources: Resources = field(name="resources")
    gpus: tuple[int, ...] = field(name="gpus", default=())


class Step(Struct, frozen=True, kw_only=True):
    """A step that has started. A job's steps are numbered from 0, and on through a requeue.

    `placements` are in the order of the shares. Times are Unix times. `exit` is the worst task's.
    """

    job: str = field(name="job")
    number: int = field(name="number")
    name: str = field(name="name")
    placements: tuple[Placement, ...] = field(name="placements")
    started_at: float = field(name="started_at")
    state: JobState = field(name="state", default=JobState.RUNNING)
    finished_at: float | None = field(name="finished_at", default=None)
    exit: Exit | None = field(name="exit", default=None)
    overlaps: bool = field(name="overlaps", default=False)
    holds_job: bool = field(name="holds_job", default=False)

    @property
    def tasks(self) -> int:
        return sum(placement.tasks for placement in self.placements)


class StepQuery(Struct, frozen=True):
    """A request for the steps of these jobs. An array's id stands for all of its elements."""

    jobs: Annotated[list[str], Meta(max_length=100_000)]


def worst(exits: list[Exit]) -> Exit:
    """Return the exit with the highest status, as a shell counts it: a signal is 128 and more."""
    return max(exits, key=shell_status, default=Exit(code=0))


def shell_status(ending: Exit) -> int:
    return 128 + ending.signal if ending.signal else ending.code or 0
