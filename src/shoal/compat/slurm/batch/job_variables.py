"""The SLURM_* variables that describe a job to its script."""

import itertools
from collections.abc import Iterable

from shoal.compat.slurm.batch.details import Details
from shoal.compat.slurm.batch.hosts import host_of
from shoal.compat.slurm.syntax import hostlists
from shoal.compat.slurm.syntax.ids import numeric_id
from shoal.records.arrays import base_id, index_of, parse_array
from shoal.records.batch import RunInfo

CLUSTER_NAME = "shoal"


def job_variables(run: RunInfo) -> dict[str, str]:
    """Return the variables of an allocation, which hold on any node and in `salloc`'s command."""
    details = Details.of(run.annotations)
    hosts = hostlists.fold([host_of(node) for node in run.nodes])
    values = {
        "JOB_ID": numeric_id(run.job),
        "JOBID": numeric_id(run.job),
        "JOB_NAME": run.name,
        "JOB_NODELIST": hosts,
        "NODELIST": hosts,
        "JOB_NUM_NODES": len(run.nodes),
        "NNODES": len(run.nodes),
        "JOB_PARTITION": details.partition or run.queue,
        "JOB_ACCOUNT": details.account,
        "JOB_QOS": details.qos,
        "CLUSTER_NAME": CLUSTER_NAME,
        "TASKS_PER_NODE": with_repeats(_tasks_per_node(run, details)),
        "JOB_CPUS_PER_NODE": with_repeats(_cpus(run, i) for i in range(len(run.nodes))),
        "RESTART_COUNT": run.requeues or "",
    }
    if run.started_at:
        values["JOB_START_TIME"] = int(run.started_at)
        if run.time_limit is not None:
            values["JOB_END_TIME"] = int(run.started_at + run.time_limit)
    return details.variables | _prefixed(values | _of_array(run))


def script_variables(run: RunInfo) -> dict[str, str]:
    """Return the variables of a batch script, which runs on the job's first node."""
    first = run.nodes[0]
    values = {
        "PROCID": 0,
        "LOCALID": 0,
        "NODEID": 0,
        "GTIDS": 0,
        "JOB_USER": run.user,
        "CPUS_ON_NODE": _cpus(run, 0),
        "GPUS_ON_NODE": first.resources.gpus or "",
        "JOB_GPUS": ",".join(first.gpus),
    }
    variables = job_variables(run) | _prefixed(values) | {"SLURMD_NODENAME": host_of(first)}
    if Details.of(run.annotations).is_unnamed:
        variables.pop("SLURM_JOB_NAME", None)
    return variables


def with_repeats(counts: Iterable[int]) -> str:
    """Return counts for each node in Slurm's short form, as in `2(x3),1`."""
    runs = [(count, len(list(same))) for count, same in itertools.groupby(counts)]
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)


def _tasks_per_node(run: RunInfo, details: Details) -> Iterable[int]:
    """Return the tasks asked for on each node, or else as many as fit, which `mpirun` starts."""
    if details.tasks and "SLURM_NTASKS" in details.variables:
        return details.tasks[: len(run.nodes)]
    each = max(1, details.cpus_per_task)
    return (max(1, _cpus(run, node) // each) for node in range(len(run.nodes)))


def _cpus(run: RunInfo, node: int) -> int:
    return max(1, int(run.nodes[node].resources.cpus))


def _of_array(run: RunInfo) -> dict[str, object]:
    if run.array is None:
        return {}
    indices = parse_array(run.array).indices
    gaps = {later - earlier for earlier, later in itertools.pairwise(indices)}
    return {
        "ARRAY_JOB_ID": base_id(run.job),
        "ARRAY_TASK_ID": index_of(run.job),
        "ARRAY_TASK_COUNT": len(indices),
        "ARRAY_TASK_MIN": indices[0],
        "ARRAY_TASK_MAX": indices[-1],
        "ARRAY_TASK_STEP": gaps.pop() if len(gaps) == 1 else 1,
    }


def _prefixed(values: dict[str, object]) -> dict[str, str]:
    return {f"SLURM_{name}": str(value) for name, value in values.items() if value != ""}
