"""Every message that agents and workers exchange with the controller."""

from typing import Annotated

from msgspec import Meta, Struct, field

from shoal.records.batch import RunInfo, SignalTarget
from shoal.records.job_files import FileInfo, FileRequest
from shoal.records.jobs import Exit, Progress, WorkerId
from shoal.records.membership import Commit, Presence, View
from shoal.records.notice import Caller, Notice
from shoal.records.steps import Step, StepSpec

VERSION = 2
HEARTBEAT_INTERVAL = 1.0
# A tail is for reading, so it stops here even in the middle of one huge line.
MAX_TAIL_BYTES = 1 << 20


class Message(Struct, frozen=True, tag_field="type"):
    """The base of all messages.

    Each spells out its tag, so that renaming a class cannot change the protocol.
    """


# Opening a connection


class Challenge(Message, frozen=True, tag="Challenge"):
    """The controller's first message on a connection: its protocol version, and a nonce to sign."""

    version: int
    nonce: str


class Hello(Message, frozen=True, tag="Hello"):
    """A caller's identity and proof of the secret. `worker` is None if the caller is an agent."""

    node: str
    worker: WorkerId | None
    nonce: str
    proof: str


class Welcome(Message, frozen=True, tag="Welcome"):
    """The end of the handshake: the controller's own proof of the secret."""

    proof: str


class Refused(Message, frozen=True, tag="Refused"):
    """The controller's notice that it will not serve this agent or worker, and why."""

    reason: str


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


class Heartbeat(Message, frozen=True, tag="Heartbeat"):
    """An agent's periodic message to show the controller that its node is alive."""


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
    pick_port: bool = False
    umask: int | None = None  # None leaves the node's own
    fixed_variables: tuple[str, ...] = ()  # those of `environment` that the node must not change
    gpus_are_named: bool = False  # otherwise they are Ray's ids, which the node turns into UUIDs
    script: bytes = b""  # the job's stored script, which the node writes out
    info: RunInfo | None = None
    certificate: str = ""  # the controller's own, for a job that has a token
    is_batch: bool = False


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


class Signal(Message, frozen=True, tag="Signal"):
    """An order to send a signal to some of a worker's processes, if the worker has started."""

    worker: WorkerId
    number: int
    target: SignalTarget = SignalTarget.MAIN


class StartExec(Message, frozen=True, tag="StartExec"):
    """An order to start a process in a worker, which connects and sends `AttachExec(key)`.

    For a step's `task`, the key is the step's, and a repeat of the order does nothing.
    """

    worker: WorkerId
    key: str
    task: int | None = None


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


# Worker to controller


class Subscribe(Message, frozen=True, tag="Follow"):
    """A worker's request to receive its job's membership updates on this connection."""


class PresenceReport(Message, frozen=True, tag="Present"):
    """A worker's report of its own training state. `serial` numbers its reports in order."""

    serial: int
    presence: Presence


class CallerReport(Message, frozen=True, tag="CallerReport"):
    """The state of a process that calls `should_stop()`. `NoticeUpdate`s come in return."""

    caller: Caller


class ProgressReport(Message, frozen=True, tag="Advanced"):
    """A worker's report of how far its job's training has come."""

    progress: Progress


class WorkerHeartbeat(Message, frozen=True, omit_defaults=True, tag="Pulse"):
    """A training worker's periodic message to show the controller that it is alive.

    `is_waiting` is true while it waits for its peers or the controller, or None if unknown.
    """

    is_waiting: bool | None = None


class Hung(Message, frozen=True, tag="Hung"):
    """A worker's report that its own training is stuck, so that the controller replaces it."""

    reason: str


class Fatal(Message, frozen=True, tag="Fatal"):
    """A worker's report of an error that fails its job, since a restart would not help."""

    reason: str
    traceback: str


class PutCheckpoint(Message, frozen=True, tag="PutSave"):
    """A worker's upload of a checkpoint taken after `rounds` iterations.

    `size` bytes follow in `FileChunk`s. If there are none, the checkpoint went to the user's own
    directory. With `commit`, it is the final one of the job's `iterate` or `train` call.
    """

    call: int
    rounds: int
    size: int
    commit: Commit | None = None


class GetCheckpoint(Message, frozen=True, tag="GetSave"):
    """A worker's request for the latest checkpoint of its job's nth `iterate` or `train` call.

    For a call that has finished, that is its result.
    """

    call: int


class GetBundle(Message, frozen=True, tag="GetBundle"):
    """A request for the archive of the job's shipped directory. The reply is a `Download`."""


class FileChunk(Message, frozen=True, tag="Piece"):
    """One part of a file that is being uploaded or downloaded. The bytes are the payload."""


# Controller to worker


class ViewUpdate(Message, frozen=True, tag="Announce"):
    """The controller's update to a worker on its job's membership.

    `heard` is the serial number of the worker's last report that the update takes into account.
    """

    view: View
    heard: int


class NoticeUpdate(Message, frozen=True, tag="NoticeUpdate"):
    """The controller's update to a caller of `should_stop()`, and the last report that it heard."""

    notice: Notice
    heard: Caller


class Download(Message, frozen=True, tag="Save"):
    """The header of a file that the controller sends. `size` bytes follow in `FileChunk`s.

    If the file is the result of a finished training call, `leader` is the slot that led it.
    """

    size: int
    leader: int | None


class Accepted(Message, frozen=True, tag="Accepted"):
    """The controller's acknowledgement of a worker's message, such as a checkpoint's upload."""


class Failed(Message, frozen=True, tag="Failed"):
    """The controller's reply that it could not store a worker's checkpoint, and why."""

    reason: str


# An exec, between a client and a node by way of the controller


class TerminalSize(Struct, frozen=True):
    """The size of a terminal, in characters."""

    rows: Annotated[int, Meta(ge=0, le=0xFFFF)]
    columns: Annotated[int, Meta(ge=0, le=0xFFFF)]


class ExecRequest(Message, frozen=True, kw_only=True, tag="ExecRequest"):
    """A client's first message: a command to run in a worker, by default the job's first.

    With `holds_job` it waits for an interactive job to start, and that job ends when it does.
    """

    command: tuple[str, ...]
    worker: int | None = None
    environment: dict[str, str] = field(default_factory=dict)  # on top of the worker's
    directory: str | None = None  # absolute, or from the worker's
    terminal: TerminalSize | None = None  # None gives it pipes
    holds_job: bool = False
    # False leaves out the worker's variables, but for those of shoal and of its GPUs.
    inherits_environment: bool = True
    gpus: tuple[int, ...] | None = None  # those that it sees, by position among the worker's
    # Files on the node that take the place of its streams. Their folders are made.
    stdin: str | None = None
    stdout: str | None = None
    stderr: str | None = None
    appends: bool = False  # otherwise the files are emptied first
    umask: int | None = None  # None leaves the worker's


class AttachExec(Message, frozen=True, tag="AttachExec"):
    """A node's first message on the connection for one exec. The reply is the `ExecRequest`."""

    key: str
    task: int | None = None


class ExecWaiting(Message, frozen=True, tag="ExecWaiting"):
    """The controller's word to a client on why its job is still queued."""

    message: str


class ExecStarted(Message, frozen=True, tag="ExecStarted"):
    """A node's notice that the command runs, so that the client may send it input."""


class ExecInput(Message, frozen=True, tag="ExecInput"):
    """Bytes for the command's stdin, as the payload. An empty payload ends the input."""


class ExecOutput(Message, frozen=True, tag="ExecOutput"):
    """Bytes that the command wrote, as the payload."""

    is_stderr: bool


class ExecConsumed(Message, frozen=True, tag="ExecConsumed"):
    """One end's notice that it has used up `size` bytes, so that the other may send as many."""

    size: Annotated[int, Meta(ge=0)]


class ExecResize(Message, frozen=True, tag="ExecResize"):
    """A client's notice of its terminal's new size."""

    size: TerminalSize


class ExecSignal(Message, frozen=True, tag="ExecSignal"):
    """A client's order to send a signal to the command's process group."""

    number: Annotated[int, Meta(ge=1, le=64)]


class ExecEnded(Message, frozen=True, tag="ExecEnded"):
    """The last message of an exec that was accepted: how its command ended."""

    exit: Exit


class ExecRefused(Message, frozen=True, tag="ExecRefused"):
    """The controller's refusal of an exec, with the HTTP status that such an error has."""

    status: int
    error: str


# A step, whose tasks are execs that share one connection to their client


class StepRequest(Message, frozen=True, tag="StepRequest"):
    """A client's first message on each connection for a step. It makes up `key` for the step.

    Once the step has started, `running` lists the tasks whose end the client has not seen.
    """

    key: Annotated[str, Meta(pattern="^[0-9a-f]{32}$")]
    spec: StepSpec
    running: list[int] | None = None


class StepStarted(Message, frozen=True, tag="StepStarted"):
    """The controller's notice that a step has its share, so that its tasks may be started."""

    step: Step


class TaskMessage(Message, frozen=True, tag="TaskMessage"):
    """A message of one task's exec. Each end numbers those that it sends, from 0."""

    task: int
    serial: int
    message: (
        ExecRequest | ExecStarted | ExecEnded
        | ExecInput | ExecOutput | ExecConsumed | ExecResize | ExecSignal
    )  # fmt: skip


class TaskReceipt(Message, frozen=True, tag="TaskReceipt"):
    """One end's notice that it is done with the other's first `count` messages for a task."""

    task: int
    count: int


class TaskConnected(Message, frozen=True, tag="TaskConnected"):
    """The controller's notice to both ends of a task to send all that has had no receipt."""

    task: int


class TaskLost(Message, frozen=True, tag="TaskLost"):
    """The controller's notice that a task is gone, and will not report its own end."""

    task: int
    exit: Exit


class StepStopping(Message, frozen=True, tag="StepStopping"):
    """The controller's notice that a step's workers are being stopped, and why."""

    reason: str


class EndStep(Message, frozen=True, tag="EndStep"):
    """A client's last message for a step, which ends what is left of its tasks."""

    exit: Exit
    is_cancelled: bool = False


class StepEnded(Message, frozen=True, tag="StepEnded"):
    """The last message of a step, once its end is stored. `reason` is why, if its job ended it."""

    reason: str = ""


AnyMessage = (
    Challenge | Hello | Welcome | Refused
    | Inventory | Heartbeat | WorkerReport | LogData
    | Launch | Adopt | Stop | Signal | ReadLogs | DeleteJobFiles | ExitWhenIdle
    | Subscribe | PresenceReport | ProgressReport | WorkerHeartbeat | Hung | Fatal
    | PutCheckpoint | GetCheckpoint | GetBundle | FileChunk
    | ReadFile | FileData
    | CallerReport | NoticeUpdate
    | ViewUpdate | Download | Accepted | Failed
    | StartExec | AttachExec | ExecRequest | ExecWaiting | ExecStarted | ExecEnded | ExecRefused
    | ExecInput | ExecOutput | ExecConsumed | ExecResize | ExecSignal
    | StepRequest | StepStarted | StepStopping | EndStep | StepEnded
    | TaskMessage | TaskReceipt | TaskConnected | TaskLost
)  # fmt: skip
