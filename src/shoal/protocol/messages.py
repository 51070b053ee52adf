"""Every message that agents and workers exchange with the controller."""

from typing import Annotated

from msgspec import Meta, Struct, field

from shoal.records.jobs import Exit, Progress, WorkerId
from shoal.records.membership import Commit, Presence, View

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
    version: int
    nonce: str


class Hello(Message, frozen=True, tag="Hello"):
    """`worker` is None when the node's agent speaks."""

    node: str
    worker: WorkerId | None
    nonce: str
    proof: str


class Welcome(Message, frozen=True, tag="Welcome"):
    proof: str


class Refused(Message, frozen=True, tag="Refused"):
    reason: str


# Agent to controller


class Inventory(Message, frozen=True, tag="Inventory"):
    pid: int
    running: list[WorkerId]
    last_job: int  # the highest number of which it has logs


class Heartbeat(Message, frozen=True, tag="Heartbeat"):
    pass


# Field names are spelt out because a node also keeps this message in a file.
class WorkerReport(Message, frozen=True, tag="WorkerReport"):
    """All that an agent knows of a worker. `port` is the one picked for a gang's rank 0."""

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
    """Part of a log. `switches` are where it changes between stdout, the first, and stderr."""

    worker: WorkerId
    offset: int
    length: int
    switches: list[int]
    size: int
    closed: bool  # the worker has ended, so `size` is final

    @property
    def is_last(self) -> bool:
        return self.closed and self.offset + self.length == self.size


class LogData(Message, frozen=True, tag="LogData"):
    """The bytes of the extents follow, joined, as the payload."""

    request: int
    extents: list[LogExtent]


# Controller to agent


class Launch(Message, frozen=True, kw_only=True, tag="Launch"):
    """Start a worker. If it was ever started here, only report on it."""

    worker: WorkerId
    command: tuple[str, ...]
    directory: str
    environment: dict[str, str]
    gpus: tuple[int | str, ...] = ()
    is_shipped: bool = False  # it runs in the job's bundle
    memory_limit: int = 0
    pick_port: bool = False


class Adopt(Message, frozen=True, tag="Adopt"):
    """Report on a worker, and never start it."""

    worker: WorkerId


class Stop(Message, frozen=True, tag="Stop"):
    """Send SIGTERM and SIGKILL after these many seconds, unless already due sooner."""

    worker: WorkerId
    term_in: float
    kill_in: float


class ReadLogs(Message, frozen=True, tag="ReadLogs"):
    request: int
    positions: list[LogPosition]


class DeleteJobFiles(Message, frozen=True, tag="Forget"):
    """Delete the files of the jobs numbered up to `last`, except those that are `kept`."""

    last: int
    kept: list[int]


class ExitWhenIdle(Message, frozen=True, tag="Retire"):
    """The controller is shutting down: exit once no worker runs, unless it comes back first."""


# Worker to controller


class Subscribe(Message, frozen=True, tag="Follow"):
    """Make this the connection on which views arrive."""


class PresenceReport(Message, frozen=True, tag="Present"):
    serial: int
    presence: Presence


class ProgressReport(Message, frozen=True, tag="Advanced"):
    progress: Progress


class WorkerHeartbeat(Message, frozen=True, tag="Pulse"):
    pass


class Hung(Message, frozen=True, tag="Hung"):
    """Replace this worker."""

    reason: str


class Fatal(Message, frozen=True, tag="Fatal"):
    """The job cannot succeed, and starting this worker again would not help."""

    reason: str
    traceback: str


class PutCheckpoint(Message, frozen=True, tag="PutSave"):
    """`size` bytes follow in `FileChunk`s. Without any, the save went to the user's own folder."""

    call: int
    rounds: int
    size: int
    commit: Commit | None = None


class GetCheckpoint(Message, frozen=True, tag="GetSave"):
    """Ask for a call's result or, while it is not committed, its latest save."""

    call: int


class GetBundle(Message, frozen=True, tag="GetBundle"):
    """Ask for the job's shipped folder. It comes as a `Download`."""


class FileChunk(Message, frozen=True, tag="Piece"):
    pass


# Controller to worker


class ViewUpdate(Message, frozen=True, tag="Announce"):
    """`heard` is the serial of the worker's last presence that the view takes into account."""

    view: View
    heard: int


class Download(Message, frozen=True, tag="Save"):
    """`size` bytes follow in `FileChunk`s. `leader` is the slot that led a committed call."""

    size: int
    leader: int | None


class Accepted(Message, frozen=True, tag="Accepted"):
    pass


class Failed(Message, frozen=True, tag="Failed"):
    reason: str


AnyMessage = (
    Challenge | Hello | Welcome | Refused
    | Inventory | Heartbeat | WorkerReport | LogData
    | Launch | Adopt | Stop | ReadLogs | DeleteJobFiles | ExitWhenIdle
    | Subscribe | PresenceReport | ProgressReport | WorkerHeartbeat | Hung | Fatal
    | PutCheckpoint | GetCheckpoint | GetBundle | FileChunk
    | ViewUpdate | Download | Accepted | Failed
)  # fmt: skip
