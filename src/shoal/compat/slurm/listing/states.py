"""Slurm's states and reasons, for shoal's jobs."""

from shoal.compat.slurm.messages import UsageError, quoted
from shoal.protocol.search import JobSummary
from shoal.records.batch import Cause
from shoal.records.jobs import JobState

# In Slurm's order. A filter may name any of them, though shoal's jobs never have some.
CODES = {
    "PENDING": "PD",
    "RUNNING": "R",
    "SUSPENDED": "S",
    "COMPLETED": "CD",
    "CANCELLED": "CA",
    "FAILED": "F",
    "TIMEOUT": "TO",
    "NODE_FAIL": "NF",
    "PREEMPTED": "PR",
    "BOOT_FAIL": "BF",
    "DEADLINE": "DL",
    "OUT_OF_MEMORY": "OOM",
    "COMPLETING": "CG",
    "CONFIGURING": "CF",
    "RESIZING": "RS",
    "RESV_DEL_HOLD": "RD",
    "REQUEUED": "RQ",
    "REQUEUE_FED": "RF",
    "REQUEUE_HOLD": "RH",
    "REVOKED": "RV",
    "SIGNALING": "SI",
    "SPECIAL_EXIT": "SE",
    "STAGE_OUT": "SO",
    "STOPPED": "ST",
}
UNFINISHED = frozenset(["PENDING", "RUNNING", "COMPLETING"])
# Seconds for which `squeue` and `scontrol` still know a job that has ended.
MIN_JOB_AGE = 300

BY_CAUSE = {
    Cause.TIME_LIMIT: "TIMEOUT",
    Cause.MEMORY: "OUT_OF_MEMORY",
    Cause.NODE_LOST: "NODE_FAIL",
    Cause.PREEMPTED: "PREEMPTED",
}
BY_STATE = {
    JobState.QUEUED: "PENDING",
    JobState.RUNNING: "RUNNING",
    JobState.SUCCEEDED: "COMPLETED",
    JobState.FAILED: "FAILED",
    JobState.CANCELLED: "CANCELLED",
}
_NAMES = {code: name for name, code in CODES.items()} | {name: name for name in CODES}
# By the reason that `shoal why` gives.
_PENDING_REASONS = {
    "held": "JobHeldUser",
    "dependency": "Dependency",
    "dependency_unmet": "DependencyNeverSatisfied",
    "begin_time": "BeginTime",
    "array_limit": "JobArrayTaskLimit",
    "turn": "Priority",
    "reserved": "Priority",
    "never_fits": "PartitionConfig",
    "nodes_unavailable": "ReqNodeNotAvail",
    "max_running_jobs": "QOSGrpJobsLimit",
    "user_limit": "QOSResourceLimit",
    "queue_maximum": "QOSResourceLimit",
}
_END_REASONS = {"TIMEOUT": "TimeLimit", "OUT_OF_MEMORY": "OutOfMemory", "NODE_FAIL": "NodeDown"}


def state_of(job: JobSummary) -> str:
    """Return a job's state. Clients cache a final one, so it is given only once the job is over."""
    if job.state is JobState.RUNNING and job.is_stopping:
        return "COMPLETING"
    if job.state is JobState.FAILED and job.cause is not None:
        return BY_CAUSE[job.cause]
    return BY_STATE[job.state]


def reason_of(job: JobSummary) -> str:
    """Return why a job waits or has failed, or "None"."""
    if job.state is JobState.QUEUED:
        return _PENDING_REASONS.get(job.waits, "Resources")
    if job.state is JobState.FAILED:
        return _END_REASONS.get(state_of(job), "NonZeroExitCode")
    return "None"


def parse_states(text: str) -> set[str]:
    """Return the states in a list of names or codes in any case, such as `pd,RUNNING` or `all`."""
    words = [word.strip().upper() for word in text.split(",") if word.strip()]
    if "ALL" in words:
        return set(CODES)
    for word in words:
        if word not in _NAMES:
            raise UsageError(
                f"Invalid job state specified: {quoted(word)}\n"
                f"Valid job states include: {','.join(CODES)}"
            )
    return {_NAMES[word] for word in words}
