"""The layout of a step: which of a job's nodes it uses, and which tasks run on each."""

from collections.abc import Sequence
from itertools import cycle, islice

from msgspec import Struct

from shoal.errors import InvalidArgument
from shoal.resources import Resources
from shoal.util.units import counted

_UNABLE = "Requested node configuration is not available"
_TOO_MANY = "More processors requested than permitted"


class Node(Struct, frozen=True, kw_only=True):
    """One node of a job, and what the job holds there. `worker` is the slot that holds it."""

    worker: int
    host: str
    cpus: int  # whole ones, and at least one
    holds: Resources
    gpus: tuple[str, ...] = ()  # their numbers on the node


class Shape(Struct, frozen=True, kw_only=True):
    """What a step asks of its job's nodes. None leaves a count to be derived from the others."""

    tasks: int | None = None
    nodes: tuple[int, int] | None = None  # the fewest and the most
    tasks_per_node: int | None = None
    cpus_per_task: int = 1
    gpus_per_task: int = 0
    required: tuple[str, ...] = ()
    excluded: tuple[str, ...] = ()
    relative: int = 0  # how many of the job's first nodes to pass over
    overcommit: bool = False


def usable_nodes(nodes: Sequence[Node], shape: Shape) -> list[Node]:
    """Return the nodes from which a step may choose, with those that it requires first."""
    hosts = [node.host for node in nodes]
    if strangers := [host for host in shape.required if host not in hosts]:
        raise InvalidArgument(
            f"{_UNABLE}: {strangers[0]} is not one of the job's nodes, {','.join(hosts)}."
        )
    if both := [host for host in shape.required if host in shape.excluded]:
        raise InvalidArgument(f"{_UNABLE}: --nodelist and --exclude both name {both[0]}.")
    left = [node for node in nodes[shape.relative :] if node.host not in shape.excluded]
    if not left:
        raise InvalidArgument(f"{_UNABLE}: --exclude and --relative leave none of the job's nodes.")
    return sorted(left, key=lambda node: node.host not in shape.required)


def lay_out(preferred: Sequence[Node], shape: Shape) -> dict[Node, int]:
    """Return the number of tasks on each node of a step, in the job's order of nodes.

    `preferred` is the result of `usable_nodes`. The step takes nodes from its start.
    """
    fewest, most = shape.nodes or (len(shape.required) or len(preferred),) * 2
    if fewest > len(preferred):
        raise InvalidArgument(f"Only allocated {len(preferred)} nodes asked for {fewest}")
    count = min(most, len(preferred), shape.tasks or most)
    tasks = shape.tasks or count * (shape.tasks_per_node or 1)
    pool = preferred
    if shape.required and len(shape.required) >= count:
        pool = preferred[: len(shape.required)]
    chosen = _with_room(pool, count, tasks, shape)
    counts = spread(tasks, [room_on(node, shape, tasks) for node in chosen])
    return dict(zip(chosen, counts, strict=True))


def _with_room(pool: Sequence[Node], count: int, tasks: int, shape: Shape) -> list[Node]:
    """Return the first `count` nodes, or the largest if the tasks do not fit on those."""
    largest = sorted(
        pool, key=lambda node: (node.host not in shape.required, -room_on(node, shape, tasks))
    )
    for chosen in (pool[:count], largest[:count]):
        rooms = [room_on(node, shape, tasks) for node in chosen]
        if all(rooms) and sum(rooms) >= tasks:
            return sorted(chosen, key=lambda node: node.worker)
    each, held = counted(shape.cpus_per_task, "CPU"), counted(sum(n.cpus for n in chosen), "CPU")
    if shape.gpus_per_task:
        each += f" and {counted(shape.gpus_per_task, 'GPU')}"
        held += f" and {counted(sum(len(node.gpus) for node in chosen), 'GPU')}"
    ceiling = f", at most {shape.tasks_per_node} a node" if shape.tasks_per_node else ""
    raise InvalidArgument(
        f"{_TOO_MANY}: the step has {counted(tasks, 'task')} of {each}{ceiling}, and the job holds "
        f"{held} on {counted(count, 'node')}. Ask for less with -n or -c, or for a larger job."
    )


def room_on(node: Node, shape: Shape, tasks: int) -> int:
    """Return how many of a step's tasks fit on a node."""
    return min(
        tasks if shape.overcommit else node.cpus // shape.cpus_per_task,
        len(node.gpus) // shape.gpus_per_task if shape.gpus_per_task else tasks,
        shape.tasks_per_node or tasks,
    )


def spread(tasks: int, rooms: Sequence[int]) -> list[int]:
    """Return how many tasks each node gets when they are dealt in turn to those with room."""
    counts = [0] * len(rooms)
    dealt = (at for turn in range(max(rooms)) for at, room in enumerate(rooms) if turn < room)
    for at in islice(dealt, tasks):
        counts[at] += 1
    return counts


def deal_ranks(counts: Sequence[int], plane: int | None) -> list[list[int]]:
    """Return the ranks on each node. They go round `plane` at a time, or else stay in blocks."""
    ranks: list[list[int]] = [[] for _ in counts]
    total, rank = sum(counts), 0
    for own, count in cycle(zip(ranks, counts, strict=True)):
        taken = min(plane or count, count - len(own))
        own.extend(range(rank, rank + taken))
        if (rank := rank + taken) == total:
            break
    return ranks
