"""What a batch script asks for, worked out without a cluster."""

from itertools import pairwise

from msgspec import Struct

from shoal.compat.slurm.submit import directives
from shoal.compat.slurm.submit.counting import count
from shoal.compat.slurm.submit.options import Treatment, options_of
from shoal.compat.slurm.submit.request import Request, read_request
from shoal.compat.slurm.submit.script import read_header
from shoal.compat.slurm.syntax import hostlists
from shoal.records.arrays import format_array, parse_array
from shoal.util.units import format_duration, format_size

_MAX_LISTED = 30


class Explanation(Struct, frozen=True, kw_only=True):
    """A script's request; in an array, that of one element. None means that it is not asked for.

    The fields in `depends_on_cluster` are given as for nodes of any size.
    """

    nodes: int
    tasks: int
    cpus_per_task: int
    gpus: int  # over all nodes
    memory_bytes_per_node: int | None
    time_limit_s: int | None
    array: list[int] | dict[str, int] | None  # many evenly spaced indices as first, last and step
    array_throttle: int | None
    name: str | None
    depends_on_cluster: list[str]
    site_names: dict[str, str]  # each is used if the cluster has it
    other_options: dict[str, str | None]
    shoal_options: list[str]  # the names of those on its #SHOAL lines
    warnings: list[str]


def explain(script: bytes) -> Explanation:
    """Explain a script's own lines, with no flags or variables. Raises where `sbatch` refuses."""
    header = read_header(script)
    request = read_request("sbatch", header.given)
    hosts = request.text("nodelist")
    layout = count(request, named_nodes=0 if "/" in hosts else len(set(hostlists.expand(hosts))))
    array = parse_array(request.array) if request.array else None
    known = options_of("sbatch")
    names = {
        n: v for n, v in request.values.items() if v and known[n].treatment is Treatment.MAPPED
    }
    others = "output error input chdir dependency begin signal export exclusive no-requeue hold"
    return Explanation(
        nodes=layout.nodes,
        tasks=sum(layout.tasks),
        cpus_per_task=layout.cpus_per_task,
        gpus=request.gpus or layout.resources.gpus * layout.nodes,
        memory_bytes_per_node=layout.resources.memory or None,
        time_limit_s=request.time,
        array=_indices(array.indices) if array else None,
        array_throttle=array.limit if array else None,
        name=request.text("job-name") or None,
        depends_on_cluster=_depends_on_cluster(request),
        site_names=names | ({"gpu-type": ",".join(request.gpu_types)} if request.gpu_types else {}),
        other_options={n: v for n, v in request.values.items() if n in others.split()},
        shoal_options=[name.replace("_", "-") for name in directives.options_of(script)],
        warnings=[*header.warnings, *request.notices, *layout.notices],
    )


def as_lines(asked: Explanation) -> list[str]:
    """Return an explanation for people, without its warnings."""
    memory, limit, array = asked.memory_bytes_per_node, asked.time_limit_s, asked.array
    is_all = "memory_bytes_per_node" in asked.depends_on_cluster and memory is None
    rows = {
        "name": asked.name or "the file's",
        "nodes": asked.nodes,
        "tasks": asked.tasks,
        "cpus_per_task": asked.cpus_per_task,
        "gpus": asked.gpus,
        "memory_bytes_per_node": format_size(memory) if memory else "all" if is_all else "no limit",
        "time limit": format_duration(limit) if limit else "the queue's",
    }
    for field in asked.depends_on_cluster:
        rows[field] = f"{rows[field]} (depends on the cluster's nodes)"
    if isinstance(array, dict):
        limit = asked.array_throttle
        rows["array"] = "{first}-{last}:{step}".format(**array).removesuffix(":1")
        rows["array"] = f"{rows['array']}%{limit}" if limit else rows["array"]
    elif array:
        rows["array"] = format_array(array, asked.array_throttle)
    rows |= {name: f"{value} (if the cluster has it)" for name, value in asked.site_names.items()}
    rows |= {name: "yes" if value is None else value for name, value in asked.other_options.items()}
    if asked.shoal_options:
        rows["#SHOAL also sets"] = ", ".join(asked.shoal_options)
    return [f"{k.replace('_bytes', '').replace('_', ' '):<17}{v}" for k, v in rows.items()]


def _indices(indices: tuple[int, ...]) -> list[int] | dict[str, int]:
    if len(indices) > _MAX_LISTED:
        first, last, step = indices[0], indices[-1], indices[1] - indices[0]
        if all(later - earlier == step for earlier, later in pairwise(indices)):
            return {"first": first, "last": last, "step": step}
    return list(indices)


def _depends_on_cluster(request: Request) -> list[str]:
    if request.nodes:
        is_open = request.nodes[0] < request.nodes[1]
    else:
        totals = [total for total in (request.ntasks, request.gpus) if total]
        is_open = min(totals, default=1) > 1 and not request.ntasks_per_node
    fields = {
        "nodes": is_open,
        "tasks": is_open and not request.ntasks,
        "cpus_per_task": request.cpus_per_gpu,
        "gpus": request.has("exclusive") or (is_open and request.gpus_per_node),
        "memory_bytes_per_node": request.wants_all_memory
        or ((is_open or request.has("exclusive")) and (request.mem_per_cpu or request.mem_per_gpu)),
    }
    return [field for field, depends in fields.items() if depends]
