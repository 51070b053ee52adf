"""The choice of nodes for a job's workers."""

from collections.abc import Iterable
from itertools import islice

from shoal.resources import Resources
from shoal.scheduler.node_choice import NodeChoice
from shoal.scheduler.spread import Spread
from shoal.scheduler.state.records import Placement, SchedulerJob, SchedulerNode
from shoal.scheduler.state.resource_index import ResourceIndex


def place(by_available: ResourceIndex[SchedulerNode], job: SchedulerJob, count: int) -> Placement:
    """Place `count` of a job's workers, or as many as fit if that is fewer.

    They go on as few nodes as possible, unless the job is spread. The tightest node that suffices
    is preferred, which leaves the emptier ones for large jobs.
    """
    size, _, spread, choice = job.shape
    if choice:
        return _place_by_choice(by_available, job, choice, count)
    if spread:
        return _place_spread(by_available, size, spread) if count >= job.at_least else {}
    for available in by_available.covering(size.times(count) if count > 1 else size):
        return {next(iter(by_available.items[available])): count}
    if count == 1:
        return {}
    offers: list[tuple[SchedulerNode, int]] = []
    for available in by_available.covering(size):
        fits = size.count_in(available)
        enough = range(count // fits + 1)
        offers += [
            (node, fits) for node, _ in zip(by_available.items[available], enough, strict=False)
        ]
    return pack(offers, count)


def _place_spread(
    by_available: ResourceIndex[SchedulerNode], size: Resources, spread: Spread
) -> Placement:
    """Give each node's part of a gang a node of its own, in the order of the ranks."""
    places: Placement = {}
    for count, wanted in spread.groups:
        amounts = by_available.covering(size.times(count))
        nodes = (n for amount in amounts for n in by_available.items[amount] if n not in places)
        places |= dict.fromkeys(islice(nodes, wanted), count)
    return places


def _place_by_choice(
    by_available: ResourceIndex[SchedulerNode], job: SchedulerJob, choice: NodeChoice, count: int
) -> Placement:
    """Place a job that cannot use every node with room for it, by looking at each of those."""
    amounts = by_available.covering(job.request.resources)
    nodes = (node for amount in amounts for node in by_available.items[amount])
    offers = [(node, fits) for node in nodes if (fits := job.count_on(node, node.available))]
    if not job.spread:
        return pack(offers, count)
    places: Placement = {}
    for each, wanted in job.spread.groups if count >= job.at_least else ():
        able = [node for node, fits in offers if fits >= each and node not in places]
        places |= dict.fromkeys(required_first(choice, able)[:wanted], each)
    return places


def required_first(choice: NodeChoice, nodes: list[SchedulerNode]) -> list[SchedulerNode]:
    """Return the required nodes among these, and then as many others as a job may have."""
    if not choice.required:
        return nodes
    others = [node for node in nodes if node.spec.name not in choice.required]
    return [node for node in nodes if node.spec.name in choice.required] + others[: choice.others]


def pack(offers: Iterable[tuple[SchedulerNode, int]], count: int) -> Placement:
    """Divide `count` workers among nodes, given how many fit on each.

    The nodes that take most are filled first, and the remainder goes on the smallest that fits it.
    """
    ranked = sorted(offers, key=lambda offer: -offer[1])
    places: Placement = {}
    for at, (node, fits) in enumerate(ranked):
        if fits >= count:
            last, _ = min((o for o in ranked[at:] if o[1] >= count), key=lambda offer: offer[1])
            places[last] = count
            break
        if fits:
            places[node] = fits
            count -= fits
    return places
