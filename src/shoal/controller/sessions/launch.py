"""The message that tells a node agent how to start a worker: command, environment and limits."""

import math
from collections.abc import Mapping

from msgspec import Struct

from shoal.controller import job_tokens
from shoal.lifecycle import Job, Worker
from shoal.protocol import environment, inheritance
from shoal.protocol.handshake import job_secret
from shoal.protocol.messages import Launch
from shoal.records import output_pattern
from shoal.records.arrays import base_id, element_id, index_of
from shoal.records.batch import HeldNode, RunInfo
from shoal.records.job_names import default_name
from shoal.records.jobs import Mode
from shoal.records.nodes import NodeSpec
from shoal.util import clock

# What a worker runs that only holds its node. The job's PATH may lack `sleep`.
_HOLD = ("/bin/sh", "-c", 'PATH="/usr/bin:/bin:$PATH" exec sleep 2147483647')


class ApiForJobs(Struct, frozen=True):
    """The URL at which nodes reach the controller's HTTP API, and the text of its certificate."""

    url: str
    certificate: str = ""


def launch_message(
    job: Job,
    worker: Worker,
    nodes: Mapping[str, NodeSpec],
    secret: str,
    api: ApiForJobs | None = None,
) -> Launch:
    """Build the message that starts one worker.

    A gang's worker sees the GPUs of all its job's workers on that node, as under torchrun.
    """
    spec, node = job.spec, nodes[worker.node]
    is_gang = spec.mode is Mode.GANG and not spec.is_batch
    runs_command = job.runs_command(worker)
    defaults = {
        "OMP_NUM_THREADS": str(max(1, math.floor(spec.resources.cpus))),
        "PYTHONUNBUFFERED": "1",
    }
    identity = {
        environment.JOB_ID: job.id,
        environment.NODE: worker.node,
        environment.WORKER: str(worker.slot),
        environment.RESTARTS: str(worker.attempt),
        environment.MODE: spec.mode.value,
        environment.MIN_WORKERS: str(spec.min_workers),
        environment.MAX_WORKERS: str(spec.max_workers),
        environment.SECRET: job_secret(secret, job.id),
        environment.NODE_ADDRESS: node.address,
        "PWD": spec.directory,
    }
    if job.is_element:
        identity[environment.ARRAY_ID] = base_id(job.id)
        identity[environment.ARRAY_INDEX] = str(index_of(job.id))
    local_workers = [worker]
    if is_gang:
        local_workers = [
            other for _, other in sorted(job.workers.items()) if other.node == worker.node
        ]
        defaults["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"
        identity |= _torchrun_variables(job, worker, local_workers, nodes)
    first = sum(len(other.gpus) for other in local_workers if other.slot < worker.slot)
    identity[environment.GPUS] = ",".join(map(str, range(first, first + len(worker.gpus))))
    declared = dict(node.variables)
    variables = inheritance.layered(defaults, spec.environment, spec.explicit_variables, declared)
    if spec.has_token and api is not None:
        variables = inheritance.overridden(variables, {environment.ADDRESS: api.url})
        identity[environment.TOKEN] = job_tokens.token_of(job, secret)
    output, is_output_shared = (
        _output_file(job, worker) if spec.output and runs_command else ("", False)
    )
    size = worker.allocation.size_for(job.request) if worker.allocation else spec.resources
    return Launch(
        worker=job.id_of(worker),
        command=spec.command if runs_command else _HOLD,
        directory=spec.directory,
        environment=variables | identity,
        fixed_variables=(*spec.explicit_variables, *declared, "PWD"),
        umask=spec.umask,
        gpus=tuple(gpu for other in local_workers for gpu in other.gpus),
        gpus_are_named=bool(node.gpu_names),
        is_shipped=spec.bundle is not None,
        output=output,
        is_output_shared=is_output_shared,
        memory_limit=spec.resources.memory,
        cpu_limit=size.cpus,
        pick_port=is_gang and worker.slot == 0,
        is_batch=spec.is_batch,
        script=spec.script if runs_command else b"",
        info=_run_info(job, worker, nodes) if spec.has_token and runs_command else None,
        certificate=api.certificate if api and spec.has_token else "",
    )


def _run_info(job: Job, worker: Worker, nodes: Mapping[str, NodeSpec]) -> RunInfo:
    spec = job.spec
    held = [each for _, each in sorted(job.holding.items())] if spec.is_batch else [worker]
    return RunInfo(
        job=job.id,
        name=spec.name or default_name(spec.command),
        user=job.request.user,
        queue=job.request.queue,
        nodes=tuple(_held_node(job, each, nodes[each.node]) for each in held),
        requeues=job.requeues,
        array=spec.array,
        started_at=(job.started_at or 0.0) + clock.offset(),
        time_limit=job.request.time_limit,
        annotations=spec.annotations,
    )


def _held_node(job: Job, worker: Worker, node: NodeSpec) -> HeldNode:
    assert worker.allocation is not None
    gpus = tuple(map(str, worker.allocation.gpus))
    return HeldNode(node.name, node.address, worker.allocation.size_for(job.request), gpus)


def _output_file(job: Job, worker: Worker) -> tuple[str, bool]:
    """Return the path of a worker's `--output` file, and whether its peers have the same one."""
    spec, index = job.spec, index_of(job.id)
    name = spec.name or default_name(spec.command)

    def path(job_id: str, slot: int) -> str:
        fields = {"job": job_id, "index": str(index_of(job_id) or 0), "worker": str(slot)}
        return output_pattern.expand(spec.output or "", name=name, **fields)

    own = path(job.id, worker.slot)
    with_workers = spec.max_workers > 1 and own == path(job.id, worker.slot + 1)
    with_elements = index is not None and own == path(
        element_id(base_id(job.id), index + 1), worker.slot
    )
    return own, with_workers or with_elements


def _torchrun_variables(
    job: Job, worker: Worker, local_workers: list[Worker], nodes: Mapping[str, NodeSpec]
) -> dict[str, str]:
    """Return the environment variables that torchrun would set for this rank."""
    hosts = list(dict.fromkeys(other.node for _, other in sorted(job.workers.items())))
    values = {
        "RANK": worker.slot,
        "WORLD_SIZE": job.spec.max_workers,
        "MASTER_ADDR": nodes[hosts[0]].address,
        "MASTER_PORT": job.port,
        "LOCAL_RANK": [other.slot for other in local_workers].index(worker.slot),
        "LOCAL_WORLD_SIZE": len(local_workers),
        "GROUP_RANK": hosts.index(worker.node),
        "GROUP_WORLD_SIZE": len(hosts),
        "ROLE_NAME": "default",
        "ROLE_RANK": worker.slot,
        "ROLE_WORLD_SIZE": job.spec.max_workers,
        "TORCHELASTIC_RESTART_COUNT": job.workers[0].attempt,
        "TORCHELASTIC_MAX_RESTARTS": job.spec.max_restarts,
        "TORCHELASTIC_RUN_ID": job.id,
        # Rank 0 hosts the TCPStore, so each attempt has a new one and shoal needs no torch.
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    omitted = inheritance.LOCAL_RANK_VARIABLES if job.spec.no_local_rank else ()
    return {name: str(value) for name, value in values.items() if name not in omitted}
