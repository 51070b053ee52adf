"""The messages between a node's agent and the controller."""

from typing import Annotated

from msgspec import Meta, Struct, field

from shoal.protocol.messages.base import Message
from shoal.records.batch import RunInfo, SignalTarget
from shoal.records.job_files import FileInfo, FileRequest
from shoal.records.jobs import Exit, WorkerId
from shoal.records.limits import NodeLimits
from shoal.records.measured import GpuReading, WorkerReading

HEARTBEAT_INTERVAL = 1.0
# A tail is for reading, so it stops here even in the middle of one huge line.
MAX_TAIL_BYTES = 1 << 20


# Agent to controller


class Inventory(Message, frozen=True, tag="Inventory"):
    """An agent's first message after the handshake: its pid, and the workers that it runs."""

    pid: int
    running: list[WorkerId]
    last_job: int  # the highest job number of which it has logs
    takes_signals: bool = False  # an agent of 0.1.0 would hang up on a `Signal`
    takes_execs: bool = False  # and on a `StartExec`
    handles_files: bool = False  # it knows `ReadFile`, and `output` in a `Launch`
    takes_tasks: bool = False  # it knows `task` in a `StartExec`
    changes_user: bool = False  # it knows `user` in a `Launch`
    limits: NodeLimits = NodeLimits()


class Heartbeat(Message, frozen=True, tag="Heartbeat"):
    """An agent's periodic message to show the controller that its node is alive.

    Some carry measurements, which a controller of an earlier release passes over.
    """

    workers: tuple[tuple[WorkerId, WorkerReading], ...] = ()
    gpus: tuple[GpuReading, ...] = ()


# Field names are spelt out because a node also keeps this message in a file.
class WorkerReport(Message, frozen=True, tag="WorkerReport"):
    """An agent's report on a worker: its pid once started, and its exit once ended.

    `port` is the MASTER_PORT that was picked, if the worker is a gang's rank 0.
    """

    worker: WorkerId = field(name="worker")
    pid: int | None = field(name="pid", default=None)
    port: int | None = field(name="port", default=None)
    exit: Exit | None = field(name="exit", default=None)


class LogPosition(Struct, frozen=True):
    """A byte offset in a worker's log. With `tail`, the start of that many last lines instead."""

    worker: WorkerId
    offset: Annotated[int, Meta(ge=0)] = 0
    tail: Annotated[int, Meta(ge=0)] | None = None
    tail_bytes: Annotated[int, Meta(ge=1, le=MAX_TAIL_BYTES)] = MAX_TAIL_BYTES


class LogExtent(Struct, frozen=True):
    """A range of bytes in a worker's log, whose whole length is `size`.

    `switches` are the offsets in the range at which it changes between stdout, which comes first,
    and stderr.
    """

    worker: WorkerId
    offset: int
    length: int
    switches: list[int]
    size: int
    closed: bool  # the worker has ended, so `size` is final
    has_gaps: bool = False  # some output could not be stored, or the log was deleted

    @property
    def is_last(self) -> bool:
        return self.closed and self.offset + self.length == self.size


class LogData(Message, frozen=True, tag="LogData"):
    """An agent's reply with ranges of workers' logs. Their bytes, joined, are the payload."""

    request: int
    extents: list[LogExtent]


class FileData(Message, frozen=True, tag="FileData"):
    """An agent's reply to a `ReadFile`. A file's bytes are the payload."""

    request: int
    info: FileInfo


# Controller to agent


class Launch(Message, frozen=True, kw_only=True, tag="Launch"):
    """An order to an agent to start a worker.

    If it was ever started on that node, the agent only reports on it.
    """

    worker: WorkerId
    command: tuple[str, ...]
    directory: str
    environment: dict[str, str]
    gpus: tuple[int | str, ...] = ()
    is_shipped: bool = False  # it runs in the directory sent with --ship
    output: str = ""  # the file that also gets its output, relative to its directory
    is_output_shared: bool = False  # other workers write that file too
    memory_limit: int = 0
    cpu_limit: float = 0.0
    pick_port: bool = False
    umask: int | None = None  # None leaves the node's own
    fixed_variables: tuple[str, ...] = ()  # those of `environment` that the node must not change
    gpus_are_named: bool = False  # otherwise they are Ray's ids, which the node turns into UUIDs
    script: bytes = b""  # the job's stored script, which the node writes out
    info: RunInfo | None = None
    certificate: str = ""  # the controller's own, for a job that has a token
    is_batch: bool = False
    user: str = ""  # the Unix account that it runs under, if not the agent's


class Adopt(Message, frozen=True, tag="Adopt"):
    """An order to an agent to report on a worker, and never to start it."""

    worker: WorkerId


class Stop(Message, frozen=True, tag="Stop"):
    """An order to send a worker SIGTERM and SIGKILL after these many seconds, unless due sooner.

    Its main process gets `notice_signal` at once, and only once, however often the order comes.
    """

    worker: WorkerId
    term_in: float
    kill_in: float
    notice_signal: int | None = None
    why: str = ""  # for a batch job, which of its `StopNotes` applies


class Signal(Message, frozen=True, tag="Signal"):
    """An order to send a signal to some of a worker's processes, if the worker has started."""

    worker: WorkerId
    number: int
    target: SignalTarget = SignalTarget.MAIN


class Note(Message, frozen=True, tag="Note"):
    """An order to add a line of shoal's own to a worker's output.

    It is only for workers that were measured, since earlier agents know neither.
    """

    worker: WorkerId
    text: str


class StartExec(Message, frozen=True, tag="StartExec"):
    """An order to start a process in a worker, which connects and sends `AttachExec(key)`.

    For a step's `task`, the key is the step's, and a repeat of the order does nothing.
    """

    worker: WorkerId
    key: str
    task: int | None = None
    step_tasks: int = 1  # how many tasks the step has, and in how many workers
    step_workers: int = 1


class ReadLogs(Message, frozen=True, tag="ReadLogs"):
    """A request to an agent for workers' logs from these positions. The reply repeats `request`."""

    request: int
    positions: list[LogPosition]


class ReadFile(Message, frozen=True, tag="ReadFile"):
    """A request to an agent for a part of a shipped job's folder. The reply repeats `request`."""

    request: int
    job: str
    asked: FileRequest


class DeleteJobFiles(Message, frozen=True, tag="Forget"):
    """An order to an agent to delete the files of jobs numbered up to `last`, except `kept`."""

    last: int
    kept: list[int]


class ExitWhenIdle(Message, frozen=True, tag="Retire"):
    """The controller's notice to an agent that it is shutting down.

    The agent exits once no worker runs, unless the controller comes back first.
    """
