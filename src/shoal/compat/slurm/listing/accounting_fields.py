"""The fields that `sacct` can show of a job and of a step."""

from collections.abc import Callable
from typing import NamedTuple

from shoal.compat.slurm.batch.job_variables import CLUSTER_NAME
from shoal.compat.slurm.listing import text
from shoal.compat.slurm.listing.jobs import JobRow
from shoal.compat.slurm.listing.steps import StepRow
from shoal.compat.slurm.listing.text import duration, moment
from shoal.protocol.api import Amount


class Field(NamedTuple):
    """A field of `sacct`, with its value for a job and for a step. A negative width aligns left."""

    name: str
    width: int
    of_job: Callable[[JobRow], object] = lambda _: ""
    of_step: Callable[[StepRow], object] = lambda _: ""


def state_of(row: JobRow) -> str:
    """Return a job's state in accounting, which has no COMPLETING."""
    if row.state == "COMPLETING":
        return "CANCELLED" if row.status.cancelled_by else "RUNNING"
    return row.state


def _state(row: JobRow) -> str:
    state, user = state_of(row), row.status.cancelled_by
    return f"{state} by {text.account(user)[0]}" if state == "CANCELLED" and user else state


def _exit_code(row: JobRow) -> str:
    """Return the job's own code. That of a script which was stopped is its batch step's alone."""
    return row.exit_code if row.state in ("FAILED", "OUT_OF_MEMORY", "NODE_FAIL") else "0:0"


def _start(row: JobRow) -> str:
    return moment(row.status.started_at, "None" if row.status.finished_at else "Unknown")


def _minutes(row: JobRow) -> object:
    limit = row.status.time_limit
    return "UNLIMITED" if limit is None else -int(-limit // 60)


def _total_cpu(row: JobRow) -> str:
    """Return a job's CPU time, which Slurm gives to the millisecond while it is under an hour."""
    minutes, rest = divmod(round(row.status.cpu_seconds * 1000), 60_000)
    if minutes >= 60 or not (minutes or rest):
        return duration(row.status.cpu_seconds)
    return f"{minutes:02}:{rest / 1000:06.3f}"


def _of_script(value: Callable[[JobRow], str], otherwise: str) -> Callable[[StepRow], str]:
    """Steps are not measured apart, so the script's line has the whole job's figure."""
    return lambda step: value(step.job) if step.number == "batch" else otherwise


def _shared(name: str, width: int, value: Callable[[JobRow], object]) -> Field:
    return Field(name, width, value, lambda step: value(step.job))


def fields(unit: str) -> list[Field]:
    """Return every field, with sizes in `unit`. A prefix means the first field that has it."""

    def tres(amount: Amount, nodes: int) -> str:
        return text.pairs(dict(sorted(text.tres(amount, nodes, unit).items())))

    def memory(row: JobRow) -> str:
        return text.size(row.amount.memory, unit)

    def max_rss(row: JobRow) -> str:
        peak = row.status.peak_worker_memory_bytes
        return text.size(peak // 1024 * 1024, unit or "K") if peak else ""

    known = [
        _shared("Account", 10, lambda r: r.details.account),
        Field("AllocCPUS", 10, lambda r: r.cpus, lambda s: s.amount.cpus),
        Field("AllocNodes", 10, lambda r: r.node_count, lambda s: len(s.nodes)),
        Field(
            "AllocTRES",
            10,
            lambda r: tres(r.amount, r.node_count) if r.nodes else "",
            lambda s: tres(s.amount, len(s.nodes)).partition(",")[2],  # a step has no billing
        ),
        _shared("Cluster", 10, lambda _: CLUSTER_NAME),
        Field("Comment", 14, lambda r: r.details.comment),
        Field("Constraints", 19, lambda r: r.status.node_label),
        Field(
            "CPUTime",
            10,
            lambda r: duration(r.elapsed * r.cpus),
            lambda s: duration(s.elapsed * s.amount.cpus),
        ),
        Field("CPUTimeRAW", 10, lambda r: r.elapsed * r.cpus, lambda s: s.elapsed * s.amount.cpus),
        Field("DerivedExitCode", 15, lambda r: r.derived_exit_code),
        Field("Elapsed", 10, lambda r: duration(r.elapsed), lambda s: duration(s.elapsed)),
        Field("ElapsedRaw", 10, lambda r: r.elapsed, lambda s: s.elapsed),
        Field("Eligible", 19, lambda r: moment(r.eligible_at), lambda s: moment(s.started_at)),
        Field("End", 19, lambda r: moment(r.status.finished_at), lambda s: moment(s.finished_at)),
        Field("ExitCode", 8, _exit_code, lambda s: s.exit_code),
        Field("GID", 6, lambda r: text.account(r.status.user)[2]),
        Field("Group", 9, lambda r: text.account(r.status.user)[1]),
        Field("JobID", -12, lambda r: r.id, lambda s: s.id),
        Field("JobIDRaw", -12, lambda r: r.number, lambda s: f"{s.job.number}.{s.number}"),
        Field("JobName", 10, lambda r: r.status.name, lambda s: s.name),
        # As in Slurm, it is on the line of the script and not of the job, if there is a script.
        Field("MaxRSS", 10, lambda r: "" if r.has_script else max_rss(r), _of_script(max_rss, "")),
        Field("NCPUS", 10, lambda r: r.cpus, lambda s: s.amount.cpus),
        Field("NNodes", 8, lambda r: r.node_count, lambda s: len(s.nodes)),
        Field("NodeList", 15, lambda r: r.node_list or "None assigned", lambda s: s.node_list),
        Field("NTasks", 8, of_step=lambda s: s.tasks),
        Field("Partition", 10, lambda r: r.partition),
        Field("Planned", 10, lambda r: duration(r.waited)),
        Field("Priority", 10, lambda r: r.status.priority),
        Field("QOS", 10, lambda r: r.details.qos or "normal"),
        Field("Reason", 22, lambda r: r.reason if r.state == "PENDING" else "None"),
        Field("ReqCPUS", 8, lambda r: r.amount.cpus, lambda s: s.amount.cpus),
        Field("ReqMem", 10, memory),
        Field("ReqNodes", 8, lambda r: r.node_count, lambda s: len(s.nodes)),
        Field("ReqTRES", 10, lambda r: tres(r.amount, r.node_count)),
        Field("Reserved", 10, lambda r: duration(r.waited)),
        Field("Restarts", 8, lambda r: r.status.requeues),
        Field("Start", 19, _start, lambda s: moment(s.started_at)),
        Field("State", 10, _state, lambda s: s.state),
        Field("StdErr", 20, lambda r: r.path(2)),
        Field("StdIn", 20, lambda r: r.path(0)),
        Field("StdOut", 20, lambda r: r.path(1)),
        Field(
            "Submit", 19, lambda r: moment(r.status.submitted_at), lambda s: moment(s.started_at)
        ),
        Field("Timelimit", 10, lambda r: duration(r.status.time_limit)),
        Field("TimelimitRaw", 12, _minutes),
        Field("TotalCPU", 10, _total_cpu, _of_script(_total_cpu, "00:00:00")),
        Field("UID", 6, lambda r: text.account(r.status.user)[0]),
        Field("User", 9, lambda r: r.status.user),
        Field("WCKey", 10, lambda r: r.details.wckey),
        Field("WorkDir", 20, lambda r: r.status.directory or ""),
    ]
    # shoal does not measure these, so they are as on a Slurm that gathers none.
    known += [_shared(name, 10, lambda _: "00:00:00") for name in _TIMES.split()]
    known += [Field(name, max(10, len(name))) for name in _EMPTY.split()]
    return sorted(known, key=lambda field: field.name.lower())


_TIMES = "Suspended SystemCPU UserCPU"
_EMPTY = """
AdminComment AssocID AveCPU AveCPUFreq AveDiskRead AveDiskWrite AvePages AveRSS AveVMSize BlockID
ConsumedEnergy ConsumedEnergyRaw Container DBIndex Extra FailedNode Flags Layout Licenses
MaxDiskRead MaxDiskReadNode MaxDiskReadTask MaxDiskWrite MaxDiskWriteNode MaxDiskWriteTask MaxPages
MaxPagesNode MaxPagesTask MaxRSSNode MaxRSSTask MaxVMSize MaxVMSizeNode MaxVMSizeTask
McsLabel MinCPU MinCPUNode MinCPUTask QOSRAW ReqCPUFreq ReqCPUFreqGov ReqCPUFreqMax ReqCPUFreqMin
Reservation ReservationId SubmitLine SystemComment TRESUsageInAve TRESUsageInMax TRESUsageInMaxNode
TRESUsageInMaxTask TRESUsageInMin TRESUsageInMinNode TRESUsageInMinTask TRESUsageInTot
TRESUsageOutAve TRESUsageOutMax TRESUsageOutMaxNode TRESUsageOutMaxTask TRESUsageOutMin
TRESUsageOutTot WCKeyID
"""
