"""The fields that `squeue` can show of a job and of a step."""

import math

from shoal.compat.slurm.batch.job_variables import CLUSTER_NAME
from shoal.compat.slurm.listing import states, text
from shoal.compat.slurm.listing.columns import Field, constant
from shoal.compat.slurm.listing.jobs import JobRow
from shoal.compat.slurm.listing.steps import StepRow
from shoal.compat.slurm.listing.text import NULL, moment, short_duration

_SHOWS_REASON = frozenset(["PENDING", "FAILED", "TIMEOUT", "OUT_OF_MEMORY"])


def _left(row: JobRow) -> float | None:
    limit = row.status.time_limit
    return None if limit is None else limit - row.elapsed


def _start(row: JobRow) -> float | None:
    job = row.status
    return job.started_at or job.finished_at or job.begins_at or row.estimated_start


def _gres(row: JobRow) -> str:
    return f"gres:gpu:{row.per_node.gpus}" if row.per_node.gpus else "N/A"


def _last(value: float | None) -> float:
    return math.inf if value is None else value


JOB_FIELDS: list[Field[JobRow]] = [
    Field("a", "account", "ACCOUNT", lambda r: r.details.account or NULL),
    Field("A", "jobid", "JOBID", lambda r: r.number),
    Field("b", "tres-per-node gres", "TRES_PER_NODE", _gres),
    Field("B", "batchhost", "EXEC_HOST", lambda r: r.listing.node_list(r.nodes[:1]) or "n/a"),
    Field("c", "mincpus", "MIN_CPUS", lambda r: r.per_node.cpus),
    Field("C", "numcpus", "CPUS", lambda r: r.cpus),
    Field("D", "numnodes", "NODES", lambda r: r.node_count),
    Field("e", "endtime", "END_TIME", lambda r: moment(r.ends_at, "NONE" if r.nodes else "N/A")),
    Field("E", "dependency", "DEPENDENCY", lambda r: r.dependency),
    Field("f", "feature", "FEATURES", lambda r: r.status.node_label or NULL),
    Field("F", "arrayjobid", "ARRAY_JOB_ID", lambda r: int(r.array)),
    Field("g", "groupname", "GROUP", lambda r: text.account(r.status.user)[1]),
    Field("G", "groupid", "GROUP", lambda r: text.account(r.status.user)[2]),
    Field("i", "jobarrayid", "JOBID", lambda r: r.id, lambda r: r.order),
    Field("j", "name", "NAME", lambda r: r.status.name),
    Field("k", "comment", "COMMENT", lambda r: r.details.comment or NULL),
    Field("K", "arraytaskid", "ARRAY_TASK_ID", lambda r: r.task or "N/A", lambda r: r.indices),
    Field(
        "l",
        "timelimit",
        "TIME_LIMIT",
        lambda r: short_duration(r.status.time_limit),
        lambda r: _last(r.status.time_limit),
    ),
    Field(
        "L", "timeleft", "TIME_LEFT", lambda r: short_duration(_left(r)), lambda r: _last(_left(r))
    ),
    Field(
        "m",
        "minmemory",
        "MIN_MEMORY",
        lambda r: r.details.memory or text.size(r.per_node.memory),
        lambda r: r.per_node.memory,
    ),
    Field("M", "timeused", "TIME", lambda r: short_duration(r.elapsed), lambda r: r.elapsed),
    Field("n", "reqnodes", "REQ_NODES", lambda r: r.listing.node_list(r.status.required_nodes)),
    Field("N", "nodelist", "NODELIST", lambda r: r.node_list),
    Field("o", "command", "COMMAND", lambda r: r.command),
    Field(
        "p",
        "priority",
        "PRIORITY",
        lambda r: f"{r.status.priority / 2**32:.14f}",
        lambda r: r.status.priority,
    ),
    Field("P", "partition", "PARTITION", lambda r: r.partition),
    Field("q", "qos", "QOS", lambda r: r.details.qos or "normal"),
    Field("Q", "prioritylong", "PRIORITY", lambda r: r.status.priority),
    Field("r", "reason", "REASON", lambda r: r.reason),
    Field(
        "R",
        "reasonlist",
        "NODELIST(REASON)",
        lambda r: f"({r.reason})" if r.state in _SHOWS_REASON else r.node_list,
    ),
    Field(
        "S",
        "starttime",
        "START_TIME",
        lambda r: moment(_start(r), "N/A"),
        lambda r: _last(_start(r)),
    ),
    Field("t", "statecompact", "ST", lambda r: states.CODES[r.state]),
    Field("T", "state", "STATE", lambda r: r.state),
    Field("u", "username", "USER", lambda r: r.status.user),
    Field("U", "userid", "UID", lambda r: text.account(r.status.user)[0]),
    Field(
        "V",
        "submittime",
        "SUBMIT_TIME",
        lambda r: moment(r.status.submitted_at),
        lambda r: r.status.submitted_at,
    ),
    Field("w", "wckey", "WCKEY", lambda r: r.details.wckey or NULL),
    Field("x", "excnodes", "EXC_NODES", lambda r: r.listing.node_list(r.status.excluded_nodes)),
    Field("Z", "workdir", "WORK_DIR", lambda r: r.status.directory or NULL),
    Field("h", "oversubscribe", "OVER_SUBSCRIBE", lambda r: "NO" if r.status.whole_nodes else "OK"),
    Field("", "batchflag", "BATCH_FLAG", lambda r: int(r.has_script)),
    Field("", "cpus-per-task", "CPUS_PER_TASK", lambda r: r.details.cpus_per_task),
    Field("", "eligibletime", "ELIGIBLE_TIME", lambda r: moment(r.eligible_at, "N/A")),
    Field("", "exit_code", "EXIT_CODE", lambda r: r.exit_code),
    Field("", "maxnodes", "MAX_NODES", lambda r: r.node_count),
    Field("", "numtasks", "TASKS", lambda r: r.tasks),
    Field("", "pendingtime", "PENDING_TIME", lambda r: r.waited),
    Field("", "requeue", "REQUEUE", lambda r: int(r.status.may_requeue)),
    Field("", "restartcnt", "RESTART_COUNT", lambda r: r.status.requeues),
    Field("", "stdin", "STDIN", lambda r: r.path(0)),
    Field("", "stdout", "STDOUT", lambda r: r.path(1)),
    Field("", "stderr", "STDERR", lambda r: r.path(2)),
    Field(
        "", "tres-alloc tres", "TRES_ALLOC", lambda r: text.pairs(text.tres(r.amount, r.node_count))
    ),
    constant("d", "mintmpdisk", "MIN_TMP_DISK", "0"),
    constant("H", "sockets", "SOCKETS_PER_NODE", "*"),
    constant("I", "cores", "CORES_PER_SOCKET", "*"),
    constant("J", "threads", "THREADS_PER_CORE", "*"),
    constant("O", "contiguous", "CONTIGUOUS", "0"),
    constant("v", "reservation", "RESERVATION", NULL),
    constant("W", "licenses", "LICENSES", NULL),
    constant("X", "corespec", "CORE_SPEC", "N/A"),
    constant("Y", "schednodes", "SCHEDNODES", NULL),
    constant("y", "nice", "NICE", "0"),
    constant("z", "sct", "S:C:T", "*:*:*"),
    constant("", "cluster", "CLUSTER", CLUSTER_NAME),
    constant("", "tres-per-job", "TRES_PER_JOB", "N/A"),
    constant("", "tres-per-task", "TRES_PER_TASK", "N/A"),
    constant("", "tres-per-socket", "TRES_PER_SOCKET", "N/A"),
]

STEP_FIELDS: list[Field[StepRow]] = [
    Field("A", "numtasks", "TASKS", lambda s: s.tasks),
    Field("i", "stepid", "STEPID", lambda s: s.id, lambda s: (s.job.order, s.number.zfill(5))),
    Field("j", "stepname name", "NAME", lambda s: s.name),
    Field("l", "timelimit", "TIME_LIMIT", lambda s: short_duration(s.job.status.time_limit)),
    Field("M", "timeused", "TIME", lambda s: short_duration(s.elapsed), lambda s: s.elapsed),
    Field("N", "nodes nodelist", "NODELIST", lambda s: s.node_list),
    Field("P", "partition", "PARTITION", lambda s: s.job.partition),
    Field("S", "starttime", "START_TIME", lambda s: moment(s.started_at), lambda s: s.started_at),
    Field("u", "username", "USER", lambda s: s.job.status.user),
    Field("U", "userid", "UID", lambda s: text.account(s.job.status.user)[0]),
    Field("", "jobid", "JOBID", lambda s: s.job.number),
    Field("", "numcpus", "CPUS", lambda s: s.amount.cpus),
    Field("", "stepstate", "STATE", lambda s: s.state),
]
