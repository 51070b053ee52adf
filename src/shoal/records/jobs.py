"""Records of jobs: the specification that a user submits, states, events and progress."""

import math
import os
import re
import signal
from enum import StrEnum
from typing import Any

from msgspec import Struct, field
from msgspec.structs import asdict

from shoal.errors import InvalidArgument
from shoal.records.arrays import JOB_ID, parse_array
from shoal.records.batch import LimitSignal, check_annotations, check_script
from shoal.records.measured import Use
from shoal.records.output_pattern import check_pattern
from shoal.resources import Resources
from shoal.util.units import format_duration, format_size

MAX_WORKERS = 10_000
MAX_WORKER_RESOURCES = Resources.of(cpus=100_000, memory=1 << 50, gpus=1024)
MAX_NAME_LENGTH = 200
MAX_COMMAND_BYTES = 2 << 20
MAX_NAMED_NODES = 10_000
MAX_PRIORITY = 1_000_000
MAX_GRACE = 7 * 86400.0
MAX_SHIPPED_BYTES = 512 << 20
MAX_SHIPPED_FILES = 100_000
_LATEST_BEGIN = 221_845_392_000.0
_CATCHABLE_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}


class Mode(StrEnum):
    """How a job's workers are scheduled and restarted.

    A gang's workers start and restart together. An elastic job runs with any number of workers in
    its range. Independent workers each start, fail and restart alone.
    """

    GANG = "gang"
    ELASTIC = "elastic"
    INDEPENDENT = "independent"


class OnTimeLimit(StrEnum):
    """What happens to a job that reaches its time limit."""

    FAIL = "fail"
    REQUEUE = "requeue"  # with a fresh limit, after notice one grace before the limit


class JobState(StrEnum):
    """The state of a job, from queued to one of its three final states."""

    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def is_final(self) -> bool:
        return self not in (JobState.QUEUED, JobState.RUNNING)


class WorkerState(StrEnum):
    """The state of one attempt of a worker, from its allocation to how it ended."""

    PENDING = "pending"  # its resources are allocated, but it has not been launched
    STARTING = "starting"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    LOST = "lost"
    PREEMPTED = "preempted"
    STOPPED = "stopped"


# Field names are spelt out so that renaming an attribute cannot change what is stored or sent.


class JobSpec(Struct, frozen=True, kw_only=True):
    """A job as submitted: a command to run on `min_workers` to `max_workers` workers.

    `resources` is for each worker. Invalid values raise InvalidArgument on construction.
    """

    command: tuple[str, ...] = field(name="command")
    directory: str = field(name="directory", default="/")
    environment: dict[str, str] = field(name="environment", default_factory=dict)
    mode: Mode = field(name="mode", default=Mode.GANG)
    min_workers: int = field(name="min_workers", default=1)
    max_workers: int = field(name="max_workers", default=1)
    resources: Resources = field(name="resources", default=Resources(millicpus=1000))
    queue: str | None = field(name="queue", default=None)
    node_label: str | None = field(name="node_label", default=None)
    priority: int = field(name="priority", default=0)
    name: str = field(name="name", default="")
    time_limit: float | None = field(name="time_limit", default=None)
    max_restarts: int = field(name="max_restarts", default=0)
    # The SHA-256 of an uploaded archive, to run in instead of `directory`.
    bundle: str | None = field(name="bundle", default=None)
    # The names in `environment` that `--env` gave. These win over what a node declares.
    explicit_variables: tuple[str, ...] = field(name="explicit_variables", default=())
    umask: int | None = field(name="umask", default=None)  # None leaves the node's own
    no_local_rank: bool = field(name="no_local_rank", default=False)
    # Seconds from the notice to SIGKILL. None leaves it to the cluster.
    grace: float | None = field(name="grace", default=None)
    # A signal that each worker's main process is sent with the notice.
    notice_signal: int | None = field(name="notice_signal", default=None)
    on_time_limit: OnTimeLimit = field(name="on_time_limit", default=OnTimeLimit.FAIL)
    # The id of a job that failed at its time limit, from whose checkpoints this one starts.
    resume: str | None = field(name="resume", default=None)
    # The number of nodes that a gang's workers are spread evenly over. None lets them be packed.
    nodes: int | None = field(name="nodes", default=None)
    # The indices of an array and how many may run at once, as in "0-99%10".
    array: str | None = field(name="array", default=None)
    # The ids of the jobs or arrays that must first succeed, end in any way, or fail.
    after: tuple[str, ...] = field(name="after", default=())
    after_any: tuple[str, ...] = field(name="after_any", default=())
    after_failure: tuple[str, ...] = field(name="after_failure", default=())
    # The pattern for the path of a file, on each worker's node, that also gets its output.
    output: str | None = field(name="output", default=None)
    hold: bool = field(name="hold", default=False)  # whether it was submitted held
    # The job of a `shoal shell`, which is cancelled once no client holds it.
    is_interactive: bool = field(name="interactive", default=False)
    # A gang of which only worker 0 runs the command, while the others hold their nodes for steps.
    # It ends as worker 0 does, and has none of torchrun's variables.
    is_batch: bool = field(name="batch", default=False)
    # An executable file that is written out for the command, at the path in SHOAL_JOB_SCRIPT.
    script: bytes = field(name="script", default=b"")
    # Notes of the submitting program, which shoal only keeps and shows.
    annotations: dict[str, str] = field(name="annotations", default_factory=dict)
    # If False, a job that is preempted or loses a node fails, and does not run again.
    may_requeue: bool = field(name="may_requeue", default=True)
    limit_signal: LimitSignal | None = field(name="limit_signal", default=None)
    # The jobs that must first start, each as an id or as "ID+SECONDS" for a delay after that.
    after_start: tuple[str, ...] = field(name="after_start", default=())
    # The arrays whose element with the same index must first succeed.
    after_element: tuple[str, ...] = field(name="after_element", default=())
    # It waits until its owner's earlier jobs of the same name have ended.
    after_namesakes: bool = field(name="after_namesakes", default=False)
    # Any one of its dependencies is enough.
    needs_one_dependency: bool = field(name="needs_one_dependency", default=False)
    # It stays queued, and is not cancelled, when a dependency can no longer hold.
    waits_if_unmet: bool = field(name="waits_if_unmet", default=False)
    begin: float | None = field(name="begin", default=None)  # its earliest start, in Unix time
    whole_nodes: bool = field(name="whole_nodes", default=False)  # it shares no node
    required_nodes: tuple[str, ...] = field(name="required_nodes", default=())
    excluded_nodes: tuple[str, ...] = field(name="excluded_nodes", default=())

    @property
    def has_token(self) -> bool:
        """Whether its workers are given a token with which to act as the job's owner."""
        return self.is_batch or bool(self.script)

    def __post_init__(self) -> None:
        self._check_command()
        self._check_workers()
        self._check_nodes()
        self._check_stopping()
        self._check_array()
        self._check_batch()
        self._check_start()
        if self.resources.millicpus < 1:
            raise InvalidArgument(f"--cpus must be 0.001 or more, not {self.resources.cpus}.")
        if min(self.resources) < 0:
            raise InvalidArgument("--memory and --gpus cannot be negative.")
        if not self.resources.fits_in(MAX_WORKER_RESOURCES):
            raise InvalidArgument(
                f"--cpus, --memory and --gpus are for one worker: at most {MAX_WORKER_RESOURCES}."
            )
        if self.max_restarts < 0:
            raise InvalidArgument(f"--max-restarts must be 0 or more, not {self.max_restarts}.")
        if abs(self.priority) > MAX_PRIORITY:
            raise InvalidArgument(f"--priority must be from -{MAX_PRIORITY} to {MAX_PRIORITY}.")
        if self.bundle is not None and not re.fullmatch("[0-9a-f]{64}", self.bundle):
            raise InvalidArgument("a job's bundle must be the digest that its upload was given.")
        if self.umask is not None and not 0 <= self.umask <= 0o777:
            raise InvalidArgument(f"a job's umask is from 0 to 511 (octal 777), not {self.umask}.")
        if self.resume is not None and not JOB_ID.fullmatch(self.resume):
            raise InvalidArgument("--resume takes the id of a job, as in --resume 12.")
        if self.output is not None:
            check_pattern(self.output)
        if len(self.name) > MAX_NAME_LENGTH:
            raise InvalidArgument(f"--name may have at most {MAX_NAME_LENGTH} characters.")

    def changed(self, fields: dict[str, Any]) -> "JobSpec":
        """Return a checked copy with these fields. Before msgspec 0.21, `replace` checks none."""
        return JobSpec(**asdict(self) | fields)

    def _check_command(self) -> None:
        if not self.command or not self.command[0]:
            raise InvalidArgument("no command was given. Put it after --, as in: -- python x.py")
        if any(not name or "=" in name for name in self.environment):
            raise InvalidArgument("the name of an environment variable is empty or holds '='.")
        text = "".join(
            [*self.command, self.directory, *self.environment, *self.environment.values()]
        )
        if "\0" in text:
            raise InvalidArgument("a command and its environment cannot hold a NUL character.")
        if max(len(text), len("=".join(self.explicit_variables))) > MAX_COMMAND_BYTES:
            raise InvalidArgument(
                f"the command and its environment exceed {format_size(MAX_COMMAND_BYTES)}. "
                "Pass large inputs in a file."
            )
        if not os.path.isabs(self.directory):
            raise InvalidArgument(f"the directory {self.directory!r} must be an absolute path.")

    def _check_array(self) -> None:
        if self.array is None:
            return
        parse_array(self.array)
        if self.resume is not None:
            raise InvalidArgument("--resume is for one job, so leave out --array.")
        if self.is_interactive:
            raise InvalidArgument("a shell is one job, so leave out --array.")

    def _check_batch(self) -> None:
        check_script(self.script)
        check_annotations(self.annotations)
        if self.is_batch and self.mode is not Mode.GANG:
            raise InvalidArgument(f"a batch job is a gang, and cannot be {self.mode}.")
        if not self.may_requeue and self.on_time_limit is OnTimeLimit.REQUEUE:
            raise InvalidArgument("--on-time-limit requeue is for a job that may be requeued.")

    def _check_start(self) -> None:
        if self.begin is not None and not 0 <= self.begin <= _LATEST_BEGIN:
            raise InvalidArgument("a job's begin time must lie between the years 1970 and 9000.")
        named = (*self.required_nodes, *self.excluded_nodes)
        if named and (len(named) > MAX_NAMED_NODES or max(map(len, named)) > MAX_NAME_LENGTH):
            raise InvalidArgument(
                f"a job may name at most {MAX_NAMED_NODES} nodes, each in at most "
                f"{MAX_NAME_LENGTH} characters."
            )

    def _check_stopping(self) -> None:
        if self.time_limit is not None and not 0 < self.time_limit < math.inf:
            raise InvalidArgument("--time-limit must be above zero. Leave it out for no limit.")
        if self.grace is not None and not 0 <= self.grace <= MAX_GRACE:
            raise InvalidArgument(f"--grace must be from 0 to {format_duration(MAX_GRACE)}.")
        if self.notice_signal is not None and self.notice_signal not in _CATCHABLE_SIGNALS:
            raise InvalidArgument(
                "--notice-signal must be a signal that a program can catch, such as USR1, "
                f"not signal {self.notice_signal}."
            )

    def _check_workers(self) -> None:
        low, high = self.min_workers, self.max_workers
        if low < 1:
            raise InvalidArgument(f"a job needs at least 1 worker, not {low}. Try -n 1.")
        if high < low:
            raise InvalidArgument(
                f"-n {low}:{high} has its minimum above its maximum. Write it as -n MIN:MAX."
            )
        if high > MAX_WORKERS:
            raise InvalidArgument(f"a job may have at most {MAX_WORKERS} workers, not {high}.")
        if low != high and self.mode is not Mode.ELASTIC:
            raise InvalidArgument(
                f"-n {low}:{high} is a range, which only --mode elastic takes. "
                f"Give one number, or drop --mode {self.mode}."
            )

    def _check_nodes(self) -> None:
        if self.nodes is None:
            return
        if self.mode is not Mode.GANG:
            raise InvalidArgument(
                f"--nodes spreads a gang, and this job is {self.mode}. Drop --nodes, or give -n "
                "one number and no --mode."
            )
        if self.nodes < 1:
            raise InvalidArgument(f"--nodes must be 1 or more, not {self.nodes}.")
        if self.nodes > self.max_workers:
            raise InvalidArgument(
                f"--nodes {self.nodes} needs a worker for each node, and -n is {self.max_workers}. "
                "-n counts all of the job's workers: raise it, or leave it out for one on each."
            )


class WorkerId(Struct, frozen=True, order=True):
    """The identity of one attempt of a job's worker.

    `slot` is the worker's number in the job, and `attempt` counts that slot's earlier starts.
    """

    job: str = field(name="job")
    slot: int = field(name="slot")
    attempt: int = field(name="attempt")


class Exit(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A record of how a worker's process ended: its exit code or signal, and any known cause."""

    code: int | None = field(name="code", default=None)
    signal: int | None = field(name="signal", default=None)
    signalled: bool = field(name="signalled", default=False)  # shoal had signalled it before
    never_started: bool = field(name="never_started", default=False)
    lost: bool = field(name="lost", default=False)
    # A cause that the exit code or the signal does not show, such as a memory limit.
    reason: str = field(name="reason", default="")
    output: str = field(name="output", default="")  # its last lines, if it failed
    out_of_memory: bool = field(name="out_of_memory", default=False)  # shoal killed it for that
    use: Use | None = field(name="use", default=None)  # None if its supervisor did not see it end

    def __str__(self) -> str:
        if self.reason:
            return self.reason
        if self.signal is None:
            return f"exited with code {self.code}"
        names = {known.value: f"{known.name} (signal {known.value})" for known in signal.Signals}
        return f"was killed by {names.get(self.signal, f'signal {self.signal}')}"


class Event(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One entry in a job's history, such as a worker's start. `seq` numbers them from 1."""

    seq: int = field(name="seq")
    time: float = field(name="time")
    type: str = field(name="type")
    job: str = field(name="job")
    worker: int | None = field(name="worker", default=None)
    attempt: int | None = field(name="attempt", default=None)
    generation: int | None = field(name="generation", default=None)
    node: str | None = field(name="node", default=None)
    pid: int | None = field(name="pid", default=None)
    exit_code: int | None = field(name="exit_code", default=None)
    signal: int | None = field(name="signal", default=None)
    reason: str | None = field(name="reason", default=None)

    @property
    def worker_id(self) -> WorkerId:
        assert self.worker is not None
        return WorkerId(self.job, self.worker, self.attempt or 0)


class Failure(Struct, frozen=True, kw_only=True):
    """The worker that caused a job to fail, with how it exited and its last lines of output."""

    worker: int = field(name="worker")
    exit_code: int | None = field(name="exit_code", default=None)
    signal: int | None = field(name="signal", default=None)
    output: str = field(name="output", default="")


class Size(Struct, frozen=True):
    """A change in a job's size: from `time` on, `workers` workers took part in its iterations."""

    time: float = field(name="time")
    workers: int = field(name="workers")


class Progress(Struct, frozen=True, kw_only=True):
    """The progress of a job's current training loop, such as a call of `shoal.iterate`.

    `call` says which of the job's loops it is. `rounds` counts its finished iterations, and
    `iterations` is the total, if known.
    """

    call: int = field(name="call")
    rounds: int = field(name="rounds")
    iterations: int | None = field(name="iterations")
    workers: int = field(name="workers")
