"""The messages of an exec, between a client and a node by way of the controller."""

from typing import Annotated

from msgspec import Meta, Struct, field

from shoal.protocol.messages.base import Message
from shoal.records.jobs import Exit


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
