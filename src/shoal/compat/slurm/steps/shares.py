"""The shares of a job that a step asks for, from its settings."""

from shoal.compat.slurm import messages
from shoal.compat.slurm.steps import gpus
from shoal.compat.slurm.steps.allocation import Allocation
from shoal.compat.slurm.steps.layout import Node, Shape, lay_out, usable_nodes
from shoal.compat.slurm.steps.settings import Settings
from shoal.compat.slurm.syntax import values
from shoal.errors import InvalidArgument
from shoal.records.steps import MAX_TASKS, Share
from shoal.resources import Resources
from shoal.util.units import format_size

# With one of these, a step takes only the CPUs of its tasks, and leaves the rest to other steps.
_EXACT = ("cpus-per-task", "cpus-per-gpu")


def shares_of(settings: Settings, allocation: Allocation) -> tuple[Share, ...]:
    """Return a share for each node of a step. Raises InvalidArgument if it could never start."""
    shape = _shape(settings, allocation)
    usable = usable_nodes(allocation.nodes, shape)
    tasks = _as_submitted(settings, allocation, shape) or lay_out(usable, shape)
    is_exact = settings.is_on("exact") or settings.is_typed("exclusive")
    is_exact = (is_exact and not settings.is_on("whole")) or settings.is_typed(*_EXACT)
    shares = []
    for (node, count), taken in zip(tasks.items(), gpus.gpus_of_step(settings, tasks), strict=True):
        cpus = (settings.count("cpus-per-gpu") or 0) * taken or count * shape.cpus_per_task
        if cpus > node.cpus and not shape.overcommit:
            raise InvalidArgument(
                f"More processors requested than permitted: the step asks for {cpus} CPUs on "
                f"{node.host}, and the job holds {node.cpus} there."
            )
        held = node.holds.cpus
        cpus_taken = min(cpus, held) if is_exact else held
        resources = Resources.of(cpus_taken, _memory(settings, node, cpus, taken), taken)
        # While this node is busy, another that the step does not use will do.
        may_move = node.host not in shape.required and not settings.is_typed("relative")
        spare = [
            other.worker
            for other in usable
            if may_move and other not in tasks and resources.fits_in(other.holds)
        ]
        shares.append(Share(tasks=count, resources=resources, workers=(node.worker, *spare)))
    return tuple(shares)


def _shape(settings: Settings, allocation: Allocation) -> Shape:
    required, excluded = (
        tuple(dict.fromkeys(allocation.host_named(host) for host in hosts))
        for hosts in (
            settings.hosts("nodelist") + settings.hosts("nodefile"),
            settings.hosts("exclude"),
        )
    )
    nodes = settings.get("nodes", values.parse_nodes)
    if not settings.is_typed("nodes") and settings.is_typed(
        "nodelist", "nodefile", "exclude", "relative"
    ):
        nodes = None
    tasks, per_node = settings.count("ntasks"), settings.count("ntasks-per-node")
    width = nodes[1] if nodes else len(required) or len(allocation.nodes)
    if settings.is_typed("ntasks-per-gpu") and not settings.is_typed("ntasks"):
        on_each = dict.fromkeys(allocation.nodes[:width], 0)
        held = [len(node.gpus) for node in on_each]
        if settings.is_typed("gres", "gpus", "gpus-per-node"):
            held = gpus.gpus_of_step(settings, on_each)
        tasks, per_node = sum(held) * (settings.count("ntasks-per-gpu") or 1), None
    if (tasks or width * (per_node or 1)) > MAX_TASKS:
        raise InvalidArgument(f"a step may have at most {MAX_TASKS} tasks.")
    if tasks and nodes and tasks < nodes[0]:
        messages.say(
            f"Warning: can't run {tasks} processes on {nodes[0]} nodes, setting nnodes to {tasks}"
        )
    if tasks and per_node and tasks > per_node * width:
        messages.say(
            f"Warning: can't honor --ntasks-per-node set to {per_node} which doesn't match "
            f"the requested tasks {tasks} with the number of requested nodes {width}. "
            "Ignoring --ntasks-per-node."
        )
        per_node = None
    cpus = settings.count("cpus-per-task") or 1
    # Slurm 22.05 does not hand the job's -c to its steps, so a step that it would not fit has 1.
    rooms = sorted((node.cpus // cpus for node in allocation.nodes), reverse=True)[:width]
    if not settings.is_typed("cpus-per-task") and sum(rooms) < (tasks or width * (per_node or 1)):
        cpus = 1
    return Shape(
        tasks=tasks,
        nodes=nodes,
        tasks_per_node=per_node,
        cpus_per_task=cpus,
        gpus_per_task=gpus.gpus_per_task(settings),
        required=required,
        excluded=excluded,
        relative=settings.count("relative", 0) or 0,
        overcommit=settings.is_on("overcommit"),
    )


def _as_submitted(settings: Settings, allocation: Allocation, shape: Shape) -> dict[Node, int]:
    """Return the job's own layout if the step leaves it as it is, and else nothing."""
    counts, width = allocation.details.tasks, len(allocation.nodes)
    is_same = (
        (shape.tasks, len(counts)) == (sum(counts), width)
        and shape.nodes in (None, (width, width))
        and not (shape.required or shape.excluded or shape.relative)
        and not settings.is_typed("ntasks-per-node", "cpus-per-task", "gpus-per-task")
    )
    return dict(zip(allocation.nodes, counts, strict=True)) if is_same else {}


def _memory(settings: Settings, node: Node, cpus: int, taken_gpus: int) -> int:
    """Return the memory that a step keeps from other steps, which is none unless it names some."""
    per = {"mem": 1, "mem-per-cpu": cpus, "mem-per-gpu": taken_gpus}
    asked = max(
        times * (settings.get(name, values.parse_memory) or 0) for name, times in per.items()
    )
    if 0 < node.holds.memory < asked:
        raise InvalidArgument(
            f"Memory required by task is not available: the step asks for {format_size(asked)} on "
            f"{node.host}, and the job holds {format_size(node.holds.memory)} there."
        )
    return min(asked, node.holds.memory)
