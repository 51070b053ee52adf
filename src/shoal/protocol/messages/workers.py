"""The messages between a worker and the controller."""

from typing import Annotated

from msgspec import Meta

from shoal.protocol.messages.base import Message
from shoal.records.jobs import Progress
from shoal.records.membership import Commit, Presence, View
from shoal.records.metrics import MAX_NAMES, Logged
from shoal.records.notice import Caller, Notice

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


class MetricsReport(Message, frozen=True, tag="MetricsReport"):
    """What a process has logged. The reply is `Accepted`, or `Failed` if a name was left out.

    `process` is a random id, and `rank` orders the processes of one worker.
    """

    process: Annotated[str, Meta(pattern="^[0-9a-f]{1,32}$")]
    rank: Annotated[int, Meta(ge=0, le=2**31)]
    logged: Annotated[list[Logged], Meta(max_length=2 * MAX_NAMES)]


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
    """The controller's reply that it could not store a worker's checkpoint or metric, and why."""

    reason: str
