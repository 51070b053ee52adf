"""Turning a request into a `JobSpec`, and submitting it. `sbatch`, `srun` and `salloc` share it."""

import os
from collections.abc import Sequence

from shoal.client.connection import ApiConnection
from shoal.client.remote import RemoteJobs
from shoal.compat.slurm import messages
from shoal.compat.slurm.batch.details import Details
from shoal.compat.slurm.messages import UsageError
from shoal.compat.slurm.submit import exports
from shoal.compat.slurm.submit.counting import Layout, Room, count
from shoal.compat.slurm.submit.dependencies import parse_dependency, without_forgotten
from shoal.compat.slurm.submit.request import Request
from shoal.compat.slurm.submit.site import Placement, Site
from shoal.compat.slurm.syntax.values import MIB
from shoal.errors import NotFound
from shoal.protocol import inheritance
from shoal.protocol.api import Amount, NodeStatus
from shoal.records.batch import LimitSignal, SignalTarget
from shoal.records.destinations import Destination
from shoal.records.jobs import MAX_NAME_LENGTH, JobSpec
from shoal.resources import Resources

KILL_WAIT = 30.0  # Slurm's seconds from SIGTERM to SIGKILL


def describe_job(
    request: Request,
    site: Site,
    *,
    name: str,
    command: Sequence[str],
    script: bytes = b"",
    path: str = "",
) -> JobSpec:
    """Return the batch job for a request, and print its notices.

    `name` is used unless --job-name is given, and `path` is where the script was read from. Both
    are empty for a script from stdin.
    """
    placement = site.place(request)
    nodes = site.nodes_of(Destination(placement.queue, placement.label)) or site.nodes
    rooms = {node.name: _room(node) for node in nodes if node.name not in placement.excluded_nodes}
    named = placement.required_nodes
    layout = count(request, list(rooms.values()), len(named))
    if len(named) >= layout.nodes:
        layout = count(request, [rooms[name] for name in named if name in rooms], len(named))
    for notice in (*request.notices, *placement.notices, *layout.notices):
        messages.warn(notice)
    directory = os.path.normpath(os.path.join(_working_directory(), request.text("chdir")))
    if not os.path.isdir(directory):
        messages.warn(
            f"there is no directory {directory} here. The job fails if its node has none."
        )
    export = request.export
    if file := request.text("export-file"):
        export = exports.read_export_file(file)
    queue = site.queue_of(placement.queue)
    is_unnamed = not (name or request.text("job-name"))
    details = _details(request, placement, layout, path, is_unnamed=is_unnamed)
    return JobSpec(
        command=tuple(command),
        script=script,
        is_batch=True,
        name=(request.text("job-name") or name or "sbatch")[:MAX_NAME_LENGTH],
        directory=directory,
        environment=exports.exported(export, os.environ),
        explicit_variables=tuple(exports.named_variables(export, os.environ)),
        umask=inheritance.current_umask(),
        nodes=layout.nodes,
        min_workers=layout.nodes,
        max_workers=layout.nodes,
        resources=layout.resources,
        whole_nodes=request.has("exclusive"),
        queue=placement.queue,
        node_label=placement.label,
        required_nodes=placement.required_nodes,
        excluded_nodes=placement.excluded_nodes,
        time_limit=request.time,
        limit_signal=_limit_signal(request),
        grace=min(KILL_WAIT, queue.max_grace) if queue else None,
        may_requeue=not request.has("no-requeue"),
        array=request.array,
        hold=request.has("hold"),
        begin=request.begin,
        waits_if_unmet=request.kill_on_invalid_dep != "yes",
        annotations=details.to_annotations(),
        **request.dependency or {},
    )


def submit(connection: ApiConnection, spec: JobSpec) -> str:
    """Submit a job, and return its id."""
    return RemoteJobs(connection).submit(with_known_dependencies(connection, spec))


def with_known_dependencies(connection: ApiConnection, spec: JobSpec) -> JobSpec:
    """Return a job without the dependencies that are met because their jobs are unknown."""

    def exists(job: str) -> bool:
        try:
            RemoteJobs(connection).status(job)
        except NotFound:
            messages.warn(f"the dependency on job {job} counts as met: there is no such job.")
            return False
        return True

    fields = {field: getattr(spec, field) for field in parse_dependency("")}
    return spec.changed(without_forgotten(fields, exists))


def _room(node: NodeStatus) -> Room:
    capacity = _resources(node.capacity)
    if node.state != "up" or node.draining:
        return Room(capacity, Resources())
    held = _resources(node.held).plus(_resources(node.held_by_others))
    return Room(capacity, capacity.minus(held))


def _resources(amount: Amount) -> Resources:
    return Resources.of(amount.cpus, amount.memory, amount.gpus)


def _limit_signal(request: Request) -> LimitSignal | None:
    if (asked := request.signal) is None:
        return None
    target = SignalTarget.SHELL if asked.to_shell else SignalTarget.STEPS
    return LimitSignal(asked.number, asked.seconds, target)


def _details(
    request: Request, placement: Placement, layout: Layout, path: str, *, is_unnamed: bool
) -> Details:
    memory = request.mem or request.mem_per_cpu or request.mem_per_gpu
    return Details(
        partition=placement.partition,
        account=request.text("account"),
        qos=request.text("qos"),
        tasks=layout.tasks,
        cpus_per_task=layout.cpus_per_task,
        memory=_shown_size(memory) if memory else "",
        comment=request.text("comment"),
        wckey=request.text("wckey"),
        command=path,
        stdin=request.text("input"),
        stdout=request.text("output"),
        stderr=request.text("error"),
        appends=request.open_mode == "append",
        is_unnamed=is_unnamed,
        variables=_variables(request, layout),
    )


def _variables(request: Request, layout: Layout) -> dict[str, str]:
    """Return the SLURM_* variables that the options decide. Most are set only if asked for."""
    has_tasks = request.ntasks or request.ntasks_per_node or request.ntasks_per_gpu
    tasks = sum(layout.tasks) if has_tasks or sum(layout.tasks) > layout.nodes else None
    sizes = {"NODE": request.mem, "CPU": request.mem_per_cpu, "GPU": request.mem_per_gpu}
    typed = ("gpus", "gpus-per-node", "gpus-per-task", "gpu-bind", "distribution")
    variables = {
        "SUBMIT_DIR": _working_directory(),
        "SUBMIT_HOST": os.uname().nodename,
        "NTASKS": tasks,
        "NPROCS": tasks,
        "NTASKS_PER_NODE": request.ntasks_per_node,
        "NTASKS_PER_GPU": request.ntasks_per_gpu,
        "CPUS_PER_TASK": request.cpus_per_task,
        "CPUS_PER_GPU": request.cpus_per_gpu,
        **{f"MEM_PER_{unit}": size // MIB for unit, size in sizes.items() if size},
        **{option.upper().replace("-", "_"): request.values.get(option) for option in typed},
        "OPEN_MODE": request.open_mode and request.open_mode[0],
        "EXPORT_ENV": request.values.get("export"),
        "JOB_DEPENDENCY": request.values.get("dependency"),
    }
    return {f"SLURM_{name}": str(value) for name, value in variables.items() if value}


def _shown_size(size: int) -> str:
    unit = next(unit for unit in "TGM" if size % (MIB << 10 * "MGT".index(unit)) == 0)
    return f"{size // MIB >> 10 * 'MGT'.index(unit)}{unit}"


def _working_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise UsageError("the current directory no longer exists. Move to another.") from None
