"""Records of batch jobs, which run one command and hold their other nodes for its steps."""

import math
import signal
from enum import StrEnum
from typing import ClassVar

from msgspec import Struct, field

from shoal.errors import InvalidArgument
from shoal.resources import Resources
from shoal.util.units import format_size

MAX_SCRIPT_BYTES = 4 << 20
MAX_ANNOTATIONS = 64
MAX_ANNOTATION_BYTES = 256 << 10
# Every user may read an annotation whose key starts with this.
PUBLIC = "public."
# As a command's first word, this runs the module of shoal that the next word names, with the
# Python of the node's agent.
NODE_PYTHON = "{node-python}"


class SignalTarget(StrEnum):
    """Which of a job's processes get a signal."""

    MAIN = "main"  # the outermost programs that handle it
    STEPS = "steps"  # the tasks of its steps, and not its command
    SHELL = "shell"  # the command's own process, and not its children
    ALL = "all"  # the command, its children and the steps


class Cause(StrEnum):
    """What ended a job's run, other than its own exit or a cancel."""

    TIME_LIMIT = "time_limit"
    MEMORY = "memory"
    NODE_LOST = "node_lost"
    PREEMPTED = "preempted"  # or evicted from a draining node


# Why a run that has no `Cause` is stopped.
CANCELLED, REQUEUED = "cancelled", "requeued"


# Field names are spelt out so that renaming an attribute cannot change what is stored or sent.


class LimitSignal(Struct, frozen=True):
    """A signal that a job gets once in each run, `before` seconds ahead of its time limit."""

    number: int = field(name="number")
    before: float = field(name="before")
    target: SignalTarget = field(name="target", default=SignalTarget.STEPS)

    def __post_init__(self) -> None:
        if self.number not in signal.valid_signals():
            raise InvalidArgument(f"there is no signal {self.number}. Name one, such as USR1.")
        if not 0 <= self.before < math.inf:
            raise InvalidArgument("a signal must come 0 or more seconds before the time limit.")


class PastRun(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A run of a job after which it was queued again."""

    started_at: float = field(name="started_at")
    finished_at: float = field(name="finished_at")
    nodes: tuple[str, ...] = field(name="nodes", default=())
    cause: Cause | None = field(name="cause", default=None)  # None if a user asked for it


class HeldNode(Struct, frozen=True):
    """A node on which a job has a worker, and what that worker holds there."""

    name: str
    address: str
    resources: Resources
    gpus: tuple[str, ...] = ()  # their numbers on the node


class RunInfo(Struct, frozen=True, kw_only=True):
    """What a worker is told of its job, in the file that SHOAL_JOB_INFO names. Times are Unix."""

    job: str
    name: str
    user: str
    queue: str
    nodes: tuple[HeldNode, ...]  # in a batch job one for each worker, and else the worker's own
    requeues: int = 0
    array: str | None = None  # the indices of its array
    started_at: float = 0.0
    time_limit: float | None = None
    annotations: dict[str, str] = {}


class StopNotes(Struct, frozen=True):
    """Lines of which a batch job's command wants one appended to `path` if the job is stopped.

    It saves them as `FILE` in its scratch directory. Their keys are a `Cause`, `CANCELLED` or
    `REQUEUED`, and `{time}` in them stands for the local time.
    """

    FILE: ClassVar[str] = "stop-notes.json"

    path: str
    lines: dict[str, str]


def check_script(script: bytes) -> None:
    if len(script) > MAX_SCRIPT_BYTES:
        raise InvalidArgument(
            f"the script is larger than {format_size(MAX_SCRIPT_BYTES)}. Keep its data in a file."
        )


def check_annotations(annotations: dict[str, str]) -> None:
    size = sum(len(key) + len(value) for key, value in annotations.items())
    if len(annotations) > MAX_ANNOTATIONS or size > MAX_ANNOTATION_BYTES:
        raise InvalidArgument(
            f"a job may have at most {MAX_ANNOTATIONS} annotations, of "
            f"{format_size(MAX_ANNOTATION_BYTES)} in all."
        )
