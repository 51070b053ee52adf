"""Every message that agents and workers exchange with the controller."""

from typing import Annotated

from msgspec import Meta, Struct

from shoal.records.jobs import Exit, Progress, WorkerId
from shoal.records.membership import Commit, Presence, View

VERSION = 2
HEARTBEAT_INTERVAL = 1.0
# A tail is for reading, so it stops here even in the middle of one huge line.
MAX_TAIL_BYTES = 1 << 20


class Message(Struct, frozen=True, tag=True):
    pass


# Opening a connection


class Challenge(Message, frozen=True):
    version: int
    nonce: str


class Hello(Message, frozen=True):
    """`worker` is None when the node's agent speaks."""

    node: str
    worker: WorkerId | None
    nonce: str
    proof: str


class Welcome(Message, frozen=True):
    proof: str


class Refused(Message, frozen=True):
    reason: str


# Agent to controller


class Inventory(Message, frozen=True):
    pid: int
    running: list[WorkerId]
    last_job: int  # the highest number of which it has logs


class Heartbeat(Message, frozen=True):
    pass


class WorkerReport(Message, frozen=True):
    """All that an agent knows of a worker. `port` is the one picked for a gang's rank 0."""

    worker: WorkerId
    pid: int | None = None
    port: int | None = None
    exit: Exit | None = None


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


class LogData(Message, frozen=True):
    """The bytes of the extents follow, joined, as the payload."""

    request: int
    extents: list[LogExtent]


# Controller to agent


class Launch(Message, frozen=True, kw_only=True):
    """Start a worker. If it was ever started here, only report on it."""

    worker: WorkerId
    command: tuple[str, ...]
    directory: str
    environment: dict[str, str]
    gpus: tuple[int | str, ...] = ()
    is_shipped: bool = False  # it runs in the job's bundle
    memory_limit: int = 0
    pick_port: bool = False


class Adopt(Message, frozen=True):
    """Report on a worker, and never start it."""

    worker: WorkerId


class Stop(Message, frozen=True):
    """Send SIGTERM and SIGKILL after these many seconds, unless already due sooner."""

    worker: WorkerId
    term_in: float
    kill_in: float


class ReadLogs(Message, frozen=True):
    request: int
    positions: list[LogPosition]


class Forget(Message, frozen=True):
    """Delete the files of the jobs numbered up to `last`, except those that are `kept`."""

    last: int
    kept: list[int]


class Retire(Message, frozen=True):
    """The controller is shutting down: exit once no worker runs, unless it comes back first."""


# Worker to controller


class Follow(Message, frozen=True):
    """Make this the connection on which views arrive."""


class Present(Message, frozen=True):
    serial: int
    presence: Presence


class Advanced(Message, frozen=True):
    progress: Progress


class Pulse(Message, frozen=True):
    pass


class Hung(Message, frozen=True):
    """Replace this worker."""

    reason: str


class Fatal(Message, frozen=True):
    """The job cannot succeed, and starting this worker again would not help."""

    reason: str
    traceback: str


class PutSave(Message, frozen=True):
    """`size` bytes follow in `Piece`s. Without any, the save went to the user's own folder."""

    call: int
    rounds: int
    size: int
    commit: Commit | None = None


class GetSave(Message, frozen=True):
    """Ask for a call's result or, while it is not committed, its latest save."""

    call: int


class GetBundle(Message, frozen=True):
    """Ask for the job's shipped folder. It comes as a `Save`."""


class Piece(Message, frozen=True):
    pass


# Controller to worker


class Announce(Message, frozen=True):
    """`heard` is the serial of the worker's last presence that the view takes into account."""

    view: View
    heard: int


class Save(Message, frozen=True):
    """`size` bytes follow in `Piece`s. `leader` is the slot that led a committed call."""

    size: int
    leader: int | None


class Accepted(Message, frozen=True):
    pass


class Failed(Message, frozen=True):
    reason: str


AnyMessage = (
    Challenge | Hello | Welcome | Refused
    | Inventory | Heartbeat | WorkerReport | LogData
    | Launch | Adopt | Stop | ReadLogs | Forget | Retire
    | Follow | Present | Advanced | Pulse | Hung | Fatal | PutSave | GetSave | GetBundle | Piece
    | Announce | Save | Accepted | Failed
)  # fmt: skip
