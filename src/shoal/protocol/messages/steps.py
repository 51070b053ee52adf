"""The messages of a step, whose tasks are execs that share one connection to their client."""

from typing import Annotated

from msgspec import Meta

from shoal.protocol.messages.base import Message
from shoal.protocol.messages.execs import (
    ExecConsumed,
    ExecEnded,
    ExecInput,
    ExecOutput,
    ExecRequest,
    ExecResize,
    ExecSignal,
    ExecStarted,
)
from shoal.records.jobs import Exit
from shoal.records.steps import Step, StepSpec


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
