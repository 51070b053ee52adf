"""Backfill planning: which nodes a blocked job reserves, and when time limits will free them."""

import heapq
import math
from collections.abc import Iterable
from functools import partial
from itertools import islice

from shoal.resources import Resources
from shoal.scheduler.allocate.placement import required_first
from shoal.scheduler.spread import Spread
from shoal.scheduler.state.node_partition import NodePartition
from shoal.scheduler.state.queue_state import QueueState
from shoal.scheduler.state.records import (
    Placement,
    SchedulerJob,
    SchedulerNode,
)

_ALL_NODES_UP_TO = 32
_EMPTIEST_NODES = 4
# A node may stay nearly free for days, so a job that is passed over repeatedly reserves spares.
_CYCLES_PER_SPARE = 8
_MAX_SPARES = 3


def reserve(partition: NodePartition, job: SchedulerJob, ready: Placement) -> Placement:
    """Return the places that a job reserves: `ready`, which are free, and the nearest to free."""
    spares = min(_MAX_SPARES, job.passed_over // max(_CYCLES_PER_SPARE, len(partition.nodes)))
    size, count, spread, choice = job.shape
    if spread:
        return _reserve_spread(partition, job, spread, ready, spares)
    missing = count - sum(ready.values()) + spares
    nodes: Iterable[SchedulerNode]
    if choice:
        nodes = [node for name, node in partition.nodes.items() if choice.allows(name)]
        uses_time_limits = True
    elif len(partition.nodes) > _ALL_NODES_UP_TO:
        nodes, uses_time_limits = _candidate_nodes(partition, job, ready, missing), False
    else:
        nodes, uses_time_limits = partition.nodes.values(), True
    # Each node offers a place for one more worker. One that time limits will free beats any other.
    offers: list[tuple[bool, float, int, SchedulerNode, float]] = []
    for node in nodes:
        if node.usable:
            if choice:
                size = job.size_on(node)
            count = ready.get(node, 0) + 1
            assured = _count_after_known_ends(size, node) if uses_time_limits else math.inf
            shortfall = count - size.fractional_count_left(node.free, node.reserved)
            offers.append((count > assured, shortfall, len(offers), node, assured))
    heapq.heapify(offers)
    places = dict(ready)
    while missing and offers:
        _, shortfall, order, node, assured = offers[0]
        count = places.get(node, 0) + 1
        if choice:
            size = job.size_on(node)
        if count <= job.at_least and size.fits_left(count, node.spec.resources, node.reserved):
            places[node], missing = count, missing - 1
            heapq.heapreplace(offers, (count >= assured, shortfall + 1, order, node, assured))
        else:
            heapq.heappop(offers)
    return places


def _reserve_spread(
    partition: NodePartition, job: SchedulerJob, spread: Spread, ready: Placement, spares: int
) -> Placement:
    """Return a node for each part of a spread gang, and `spares` more for its largest part.

    A node that is `ready` for a smaller part may be the nearest to free for a larger one.
    """
    choice = job.request.node_choice
    is_large = not choice and len(partition.nodes) > _ALL_NODES_UP_TO

    def distance(count: int, node: SchedulerNode) -> tuple[bool, float, bool]:
        size = job.size_on(node)
        is_unsure = not is_large and count > _count_after_known_ends(size, node)
        shortfall = count - size.fractional_count_left(node.free, node.reserved)
        return is_unsure, max(0.0, shortfall), node not in ready

    def choose(nodes: Iterable[SchedulerNode]) -> Placement:
        places: Placement = {}
        for count, wanted in (*spread.groups, (spread.groups[0][0], spares)):
            able = (
                node
                for node in nodes
                if node.usable
                and node not in places
                and (not choice or choice.allows(node.spec.name))
                and job.size_on(node).fits_left(count, node.spec.resources, node.reserved)
            )
            if choice and choice.required:  # its spread is even, and a spare is of no use to it
                nearest = required_first(choice, sorted(able, key=partial(distance, count)))
                return dict.fromkeys(nearest, count)
            places |= dict.fromkeys(heapq.nsmallest(wanted, able, partial(distance, count)), count)
        return places

    if is_large:
        places = choose(_candidate_nodes(partition, job, ready, spread.nodes - len(ready) + spares))
        if spread.placeable((count, 1) for count in places.values()) == job.at_least:
            return places
    return choose(partition.nodes.values())


def _count_after_known_ends(size: Resources, node: SchedulerNode) -> int:
    """Return how many workers fit, unreserved, once all workers with a known end have gone."""
    _, free_at_last = (node.free_over_time or _compute_free_over_time(node))[-1]
    return size.count_left(free_at_last, node.reserved)


def _candidate_nodes(
    partition: NodePartition, job: SchedulerJob, ready: Placement, missing: int
) -> Iterable[SchedulerNode]:
    """Return the few nodes that a reservation considers in a large partition.

    They are the nodes that fit a worker already, those of the job's last reservation (or else the
    emptiest), and those on which a worker recently ended.
    """
    earlier = [node for node in job.last_reservation if node.spec.label == partition.label]
    emptiest = (
        () if earlier else islice(partition.by_available.descending(), _EMPTIEST_NODES + missing)
    )
    return dict.fromkeys((*ready, *earlier, *partition.recently_released, *emptiest))


def free_at(node: SchedulerNode, size: Resources, most: int) -> list[float]:
    """Return the times by which one worker, two, and so on up to `most` will fit on the node.

    The list is shorter if time limits and graces do not free that much.
    """
    times: list[float] = []
    for time, free in node.free_over_time or _compute_free_over_time(node):
        times += [time] * (min(most, size.count_in(free)) - len(times))
        if len(times) == most:
            break
    return times


def spread_free_at(places: Placement, job: SchedulerJob, spread: Spread) -> float:
    """Return the time by which a spread gang will fit within these places, or infinity."""
    by_node = [free_at(node, job.size_on(node), most) for node, most in places.items()]
    due, needed = -math.inf, 0
    for count, nodes in spread.groups:
        needed += nodes  # the nodes of the larger parts have room for a smaller one too
        times = sorted([times[count - 1] for times in by_node if len(times) >= count])
        due = max(due, times[needed - 1] if len(times) >= needed else math.inf)
    return due


def _compute_free_over_time(node: SchedulerNode) -> list[tuple[float, Resources]]:
    """Compute and cache (time, free resources) for now and after each known end of a worker."""
    free_over_time = node.free_over_time = [(-math.inf, node.free)]
    endings = [
        (worker.ends_by, worker.size)
        for worker in node.workers.values()
        if worker.job.deadline < math.inf or worker.leaves_by < math.inf
    ]
    for ends_by, freed in sorted(endings):
        free_over_time.append((ends_by, free_over_time[-1][1].plus(freed)))
    return free_over_time


def headroom_at(queue_state: QueueState, need: Resources) -> float:
    """Return when time limits will let `need` fit under the queue's maximum, or infinity."""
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
