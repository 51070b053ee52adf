"""Every message that agents, workers and clients exchange with the controller."""

from shoal.protocol.messages.agents import (
    HEARTBEAT_INTERVAL,
    MAX_TAIL_BYTES,
    Adopt,
    DeleteJobFiles,
    ExitWhenIdle,
    FileData,
    Heartbeat,
    Inventory,
    Launch,
    LogData,
    LogExtent,
    LogPosition,
    Note,
    ReadFile,
    ReadLogs,
    Signal,
    StartExec,
    Stop,
    WorkerReport,
)
from shoal.protocol.messages.base import VERSION, Challenge, Hello, Message, Refused, Welcome
from shoal.protocol.messages.execs import (
    AttachExec,
    ExecConsumed,
    ExecEnded,
    ExecInput,
    ExecOutput,
    ExecRefused,
    ExecRequest,
    ExecResize,
    ExecSignal,
    ExecStarted,
    ExecWaiting,
    TerminalSize,
)
from shoal.protocol.messages.steps import (
    EndStep,
    StepEnded,
    StepRequest,
    StepStarted,
    StepStopping,
    TaskConnected,
    TaskLost,
    TaskMessage,
    TaskReceipt,
)
from shoal.protocol.messages.workers import (
    Accepted,
    CallerReport,
    Download,
    Failed,
    Fatal,
    FileChunk,
    GetBundle,
    GetCheckpoint,
    Hung,
    MetricsReport,
    NoticeUpdate,
    PresenceReport,
    ProgressReport,
    PutCheckpoint,
    Subscribe,
    ViewUpdate,
    WorkerHeartbeat,
)

__all__ = [
    "HEARTBEAT_INTERVAL", "MAX_TAIL_BYTES", "VERSION", "Accepted", "Adopt", "AnyMessage",
    "AttachExec", "CallerReport", "Challenge", "DeleteJobFiles", "Download", "EndStep",
    "ExecConsumed", "ExecEnded", "ExecInput", "ExecOutput", "ExecRefused", "ExecRequest",
    "ExecResize", "ExecSignal", "ExecStarted", "ExecWaiting", "ExitWhenIdle", "Failed", "Fatal",
    "FileChunk", "FileData", "GetBundle", "GetCheckpoint", "Heartbeat", "Hello", "Hung",
    "Inventory", "Launch", "LogData", "LogExtent", "LogPosition", "Message", "MetricsReport",
    "Note", "NoticeUpdate",
    "PresenceReport", "ProgressReport", "PutCheckpoint", "ReadFile", "ReadLogs", "Refused",
    "Signal", "StartExec", "StepEnded", "StepRequest", "StepStarted", "StepStopping", "Stop",
    "Subscribe", "TaskConnected", "TaskLost", "TaskMessage", "TaskReceipt", "TerminalSize",
    "ViewUpdate", "Welcome", "WorkerHeartbeat", "WorkerReport",
]  # fmt: skip

AnyMessage = (
    Challenge | Hello | Welcome | Refused
    | Inventory | Heartbeat | WorkerReport | LogData
    | Launch | Adopt | Stop | Signal | ReadLogs | DeleteJobFiles | ExitWhenIdle
    | Subscribe | PresenceReport | ProgressReport | WorkerHeartbeat | Hung | Fatal
    | PutCheckpoint | GetCheckpoint | GetBundle | FileChunk
    | ReadFile | FileData
    | CallerReport | NoticeUpdate | MetricsReport
    | ViewUpdate | Download | Accepted | Failed
    | Note
    | StartExec | AttachExec | ExecRequest | ExecWaiting | ExecStarted | ExecEnded | ExecRefused
    | ExecInput | ExecOutput | ExecConsumed | ExecResize | ExecSignal
    | StepRequest | StepStarted | StepStopping | EndStep | StepEnded
    | TaskMessage | TaskReceipt | TaskConnected | TaskLost
)  # fmt: skip
