"""Counting a request's nodes and tasks, and what each node must give."""

from collections.abc import Sequence
from typing import NamedTuple

from shoal.compat.slurm.messages import UsageError
from shoal.compat.slurm.submit.request import Request
from shoal.records.jobs import MAX_WORKERS
from shoal.resources import Resources


class Layout(NamedTuple):
    """A job's tasks on each node. Every node gives `resources`, which is enough for the first."""

    tasks: tuple[int, ...]
    cpus_per_task: int
    resources: Resources
    notices: tuple[str, ...] = ()

    @property
    def nodes(self) -> int:
        return len(self.tasks)


class Room(NamedTuple):
    """The size of a node that the job may use, and how much of it is free now."""

    capacity: Resources
    free: Resources


def count(request: Request, rooms: Sequence[Room] = (), named_nodes: int = 0) -> Layout:
    """Lay a request out on the fewest nodes that can hold it. With no `rooms`, any size fits.

    A range of nodes with no number of tasks gets as many as are free now. If nothing fits, the
    layout on the fewest nodes is returned, for the controller to refuse with its numbers.
    """
    least, most, notices = _node_range(request, named_nodes)
    choices = range(least, max(least, min(most, len(rooms))) + 1)
    capacities, free = [room.capacity for room in rooms], [room.free for room in rooms]
    nodes = next((n for n in choices if _fits(request, n, capacities)), least)
    if request.nodes and most > least:
        if not request.ntasks:
            nodes = next((n for n in reversed(choices) if _fits(request, n, free)), nodes)
        notices.append(f"--nodes={request.text('nodes')} is fixed at submission, at {nodes}.")
    if len(choices) > 1 and not _fits(request, nodes, capacities):
        notices.append(
            f"the job fits on no number of nodes from {least} to {choices[-1]}, since each of its "
            "nodes must give the same share."
        )
    tasks, cpus_per_task, size = _shares(request, nodes)
    size = size._replace(memory=_memory(request, size, capacities))
    if request.mem_per_gpu and not size.gpus:
        raise UsageError("--mem-per-gpu is for a job with GPUs. Ask for some, or use --mem.")
    if request.cpus_per_gpu and not size.gpus and not request.has("exclusive"):
        notices.append("--cpus-per-gpu is ignored: the job asks for no GPU.")
    if request.gpus and size.gpus * nodes != request.gpus:
        notices.append(
            f"the job gets {size.gpus * nodes} GPUs for --gpus={request.gpus}, since each of its "
            f"nodes gives {size.gpus}."
        )
    each, extra = divmod(tasks, nodes)
    spread = (each + 1,) * extra + (each,) * (nodes - extra)
    return Layout(spread, cpus_per_task, size, tuple(notices))


def _node_range(request: Request, named_nodes: int) -> tuple[int, int, list[str]]:
    """Return the least and the most nodes that the options allow, and warnings about them."""
    tasks, gpus, notices = _total_tasks(request), request.gpus, []
    # Without --nodes, only a total can be spread over more nodes than it must.
    least, most = request.nodes or (1, MAX_WORKERS if tasks or gpus else 1)
    if request.ntasks and request.ntasks < least:
        notices.append(f"can't run {tasks} processes on {least} nodes, setting nnodes to {tasks}")
        least = request.ntasks
    most = most if request.nodes else max(most, named_nodes)
    if named_nodes > most:
        raise UsageError(
            f"invalid number of nodes: --nodelist names {named_nodes}, all of them required, "
            f"and --nodes allows {most}. To choose among nodes, --exclude the others."
        )
    least = max(least, min(named_nodes, tasks or most, gpus or most))
    if tasks and request.ntasks_per_node:
        if (needed := _ceil(tasks, request.ntasks_per_node)) > most:
            raise UsageError(
                f"{tasks} tasks need {needed} nodes at {request.ntasks_per_node} on each, "
                f"and the job may have {most}. Raise --nodes, or lower --ntasks."
            )
        least = max(least, needed)
    if gpus and request.gpus_per_node:
        needed, rest = divmod(gpus, request.gpus_per_node)
        if rest or not least <= needed <= most:
            raise UsageError(
                f"--gpus={gpus} is not the job's nodes times its {request.gpus_per_node} GPUs for "
                "each node. Give only one of the two."
            )
        least = most = needed
    for total, things in ((tasks, "tasks"), (gpus, "GPUs")):
        if total and total < least:
            raise UsageError(
                f"the job has {least} nodes and only {total} {things} in all, and each node needs "
                "one. Ask for fewer nodes, or give a number for each node."
            )
        most = min(most, total or most)
    if least > MAX_WORKERS:
        raise UsageError(f"a job may have at most {MAX_WORKERS} nodes, not {least}.")
    return least, most, notices


def _total_tasks(request: Request) -> int | None:
    """Return the number of tasks, unless it depends on the number of nodes."""
    if request.ntasks or request.ntasks_per_node or not request.gpus:
        return request.ntasks
    if request.gpus_per_task:
        return _ceil(request.gpus, request.gpus_per_task)
    return request.gpus * request.ntasks_per_gpu if request.ntasks_per_gpu else None


def _shares(request: Request, nodes: int) -> tuple[int, int, Resources]:
    """Return the tasks in all, the CPUs of each, and the resources of each of `nodes` nodes."""
    gpus = max(request.gpus_per_node or 0, _ceil(request.gpus or 0, nodes))
    per_node = request.ntasks_per_node or gpus * (request.ntasks_per_gpu or 0) or 1
    tasks = _total_tasks(request) or nodes * per_node
    here = _ceil(tasks, nodes)
    gpus = max(gpus, here * (request.gpus_per_task or 0))
    if request.ntasks_per_gpu and request.ntasks:
        gpus = gpus or _ceil(here, request.ntasks_per_gpu)
    if request.ntasks_per_gpu and not gpus:
        raise UsageError("--ntasks-per-gpu needs a number of GPUs or of tasks, as in --gpus=2.")
    cpus = max(here * (request.cpus_per_task or 1), gpus * (request.cpus_per_gpu or 0))
    cpus_per_task, cpus = cpus // here, max(cpus, request.mincpus or 0)
    return tasks, cpus_per_task, Resources.of(cpus, _memory_for(request, cpus, gpus), gpus)


def _memory_for(request: Request, cpus: int, gpus: int) -> int:
    return request.mem or cpus * (request.mem_per_cpu or 0) or gpus * (request.mem_per_gpu or 0)


def _memory(request: Request, size: Resources, capacities: Sequence[Resources]) -> int:
    """Return each node's memory. What depends on the node is the least that any would give."""
    nodes = [each for each in capacities if size.fits_in(each)]
    if request.wants_all_memory:
        return min((each.memory for each in nodes), default=0)
    if request.has("exclusive") and nodes:
        return min(min(n.memory, _memory_for(request, int(n.cpus), n.gpus)) for n in nodes)
    return size.memory


def _fits(request: Request, nodes: int, sizes: Sequence[Resources]) -> bool:
    return sum(map(_shares(request, nodes)[2].fits_in, sizes)) >= nodes


def _ceil(total: int, parts: int) -> int:
    return -(-total // parts)
