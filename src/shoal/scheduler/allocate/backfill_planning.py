"""Where a job that does not fit yet should wait, and when the room will be there."""

import heapq
import math
from collections.abc import Iterable
from itertools import islice

from shoal.resources import Resources
from shoal.scheduler.state.node_partition import NodePartition
from shoal.scheduler.state.queue_state import QueueState
from shoal.scheduler.state.records import (
    Placement,
    SchedulerJob,
    SchedulerNode,
)

_ALL_NODES_UP_TO = 32
_ROOMIEST = 4
# A node may be nearly free for days. A job that is passed over again and again keeps more nodes.
_PASSES_PER_SPARE = 8
_MOST_SPARES = 3


def reserve(partition: NodePartition, job: SchedulerJob, ready: Placement) -> Placement:
    """Add, to the places that are free already, those that are nearest to being free."""
    size, missing = job.request.resources, job.at_least - sum(ready.values())
    missing += min(_MOST_SPARES, job.passed_over // max(_PASSES_PER_SPARE, len(partition.nodes)))
    if len(partition.nodes) > _ALL_NODES_UP_TO:
        nodes, heeds_limits = _likely_nodes(partition, job, ready, missing), False
    else:
        nodes, heeds_limits = partition.nodes.values(), True
    # Each node offers its next place. A place that time limits will free beats any other.
    offers: list[tuple[bool, float, int, SchedulerNode, float]] = []
    for node in nodes:
        if node.usable:
            count = ready.get(node, 0) + 1
            in_sight = _in_sight(size, node) if heeds_limits else math.inf
            lack = count - size.fractional_count_left(node.free, node.kept)
            offers.append((count > in_sight, lack, len(offers), node, in_sight))
    heapq.heapify(offers)
    places = dict(ready)
    while missing and offers:
        _, lack, order, node, in_sight = offers[0]
        count = places.get(node, 0) + 1
        if count <= job.at_least and size.fits_left(count, node.spec.resources, node.kept):
            places[node], missing = count, missing - 1
            heapq.heapreplace(offers, (count >= in_sight, lack + 1, order, node, in_sight))
        else:
            heapq.heappop(offers)
    return places


def _in_sight(size: Resources, node: SchedulerNode) -> int:
    """How many workers fit in what is not kept, once all that has an end has gone."""
    _, free_at_last = (node.outlook or _look_ahead(node))[-1]
    return size.count_left(free_at_last, node.kept)


def _likely_nodes(
    partition: NodePartition, job: SchedulerJob, ready: Placement, missing: int
) -> Iterable[SchedulerNode]:
    """In a large pool, a reservation moves only to nodes where something has happened."""
    earlier = [node for node in job.reserved if node.spec.label == partition.label]
    roomiest = () if earlier else islice(partition.by_available.descending(), _ROOMIEST + missing)
    return dict.fromkeys((*ready, *earlier, *partition.recent, *roomiest))


def free_at(node: SchedulerNode, size: Resources, most: int) -> list[float]:
    """When time limits will have made room on the node for one worker, for two, and up to `most`.

    The list ends where they free no more.
    """
    times: list[float] = []
    for time, free in node.outlook or _look_ahead(node):
        times += [time] * (min(most, size.count_in(free)) - len(times))
        if len(times) == most:
            break
    return times


def _look_ahead(node: SchedulerNode) -> list[tuple[float, Resources]]:
    """What is free now, and after each worker that has an end."""
    outlook = node.outlook = [(-math.inf, node.free)]
    endings = [
        (worker.ends_by, worker.size)
        for worker in node.workers.values()
        if worker.job.deadline < math.inf or worker.leaves_by < math.inf
    ]
    for ends_by, freed in sorted(endings):
        outlook.append((ends_by, outlook[-1][1].plus(freed)))
    return outlook


def headroom_at(queue_state: QueueState, need: Resources) -> float:
    """When time limits will have brought a queue far enough below its maximum."""
    available = queue_state.maximum.minus(queue_state.used)
    if need.count_in(available):
        return -math.inf
    endings = (
        (job.deadline, job.request.resources, count)
        for leaf in queue_state.walk()
        for job, count in leaf.jobs.items()
    )
    for ends_by, size, count in sorted(endings):
        available = available.plus(size, count)
        if need.count_in(available):
            return ends_by
    return math.inf


def earliest_start(
    partition: NodePartition, job: SchedulerJob, before: Iterable[SchedulerJob], now: float
) -> float:
    """When time limits let the job start at the latest, if the jobs `before` it go first."""
    by_available = {node: node.free for node in partition.nodes.values() if node.usable}
    endings = [
        (worker.ends_by, serial, node, worker.size)
        for node in by_available
        for serial, worker in node.workers.items()
    ]
    heapq.heapify(endings)
    serial = 0
    for starter in (*before, job):
        size, missing = starter.request.resources, starter.at_least
        fits = {node: size.count_in(available) for node, available in by_available.items()}
        found = sum(fits.values())
        while found < missing:
            if not endings or endings[0][0] == math.inf:
                return math.inf
            ends_by, _, node, freed = heapq.heappop(endings)
            now, by_available[node] = max(now, ends_by), by_available[node].plus(freed)
            found -= fits[node]
            fits[node] = size.count_in(by_available[node])
            found += fits[node]
        for node, count in fits.items():
            if taken := min(count, missing):
                missing, serial, amount = missing - taken, serial - 1, size.times(taken)
                by_available[node] = by_available[node].minus(amount)
                heapq.heappush(endings, (starter.end_if_started(now), serial, node, amount))
    return now
