"""The tasks of a step that has its share: their ranks, their GPUs and their SLURM_* variables."""

from collections.abc import Sequence
from typing import NamedTuple

from shoal.compat.slurm.batch.job_variables import with_repeats
from shoal.compat.slurm.steps.allocation import Allocation
from shoal.compat.slurm.steps.gpus import binding_of
from shoal.compat.slurm.steps.layout import deal_ranks
from shoal.compat.slurm.steps.settings import Settings
from shoal.compat.slurm.syntax import hostlists
from shoal.records.steps import Step

# The options that a task can read back from its variables.
_ECHOED = {
    "ntasks-per-node": "NTASKS_PER_NODE",
    "ntasks-per-gpu": "NTASKS_PER_GPU",
    "cpus-per-task": "CPUS_PER_TASK",
    "cpus-per-gpu": "CPUS_PER_GPU",
    "gpus": "GPUS",
    "gpus-per-node": "GPUS_PER_NODE",
    "gpus-per-task": "GPUS_PER_TASK",
    "distribution": "DISTRIBUTION",
}


class Task(NamedTuple):
    """One task of a step. An empty value in `variables` takes that variable away."""

    rank: int
    host: str
    node: int  # its node's index in the step
    gpus: tuple[int, ...]  # by position among its worker's
    variables: dict[str, str]


def tasks_of(step: Step, settings: Settings, allocation: Allocation) -> list[Task]:
    """Return a step's tasks in the order of its placements, which need not be that of the ranks."""
    nodes = {node.worker: node for node in allocation.nodes}
    in_order = sorted(step.placements, key=lambda placement: placement.worker.slot)
    counts = [placement.tasks for placement in in_order]
    ranks, bind = deal_ranks(counts, settings.plane), binding_of(settings)
    hosts = [nodes[placement.worker.slot].host for placement in in_order]
    of_step = _of_step(step, settings, hosts, counts) | {"JOB_USER": allocation.run.user}
    tasks = []
    for placement in step.placements:
        index, node = in_order.index(placement), nodes[placement.worker.slot]
        of_node = {
            "NODEID": index,
            "GTIDS": ",".join(map(str, ranks[index])),
            "CPUS_ON_NODE": max(1, int(placement.resources.cpus)),
            "GPUS_ON_NODE": len(placement.gpus) or "",
            "STEP_GPUS": ",".join(node.gpus[gpu] for gpu in placement.gpus),
        }
        for local_rank, rank in enumerate(ranks[index]):
            own = of_step | of_node | {"PROCID": rank, "LOCALID": local_rank}
            variables = {f"SLURM_{name}": str(value) for name, value in own.items()}
            variables["SLURMD_NODENAME"] = node.host
            gpus = tuple(bind(local_rank, placement.gpus))
            tasks.append(Task(rank, node.host, index, gpus, variables))
    return tasks


def _of_step(
    step: Step, settings: Settings, hosts: Sequence[str], counts: Sequence[int]
) -> dict[str, object]:
    of_step: dict[str, object] = {
        "STEP_ID": step.number,
        "STEPID": step.number,
        "STEP_NODELIST": hostlists.fold(hosts),
        "STEP_NUM_NODES": len(hosts),
        "STEP_NUM_TASKS": step.tasks,
        "STEP_TASKS_PER_NODE": with_repeats(counts),
    }
    if not settings.is_on("preserve-env"):
        of_step |= {
            "NTASKS": step.tasks,
            "NPROCS": step.tasks,
            "NNODES": len(hosts),
            "TASKS_PER_NODE": with_repeats(counts),
        }
    return of_step | {
        variable: settings.text(name)
        for name, variable in _ECHOED.items()
        if settings.is_typed(name)
    }
