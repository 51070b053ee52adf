"""The choice of nodes for a job's workers."""

from collections.abc import Iterable

from shoal.resources import Resources
from shoal.scheduler.state.records import Placement, SchedulerNode
from shoal.scheduler.state.resource_index import ResourceIndex


def place(by_available: ResourceIndex[SchedulerNode], size: Resources, count: int) -> Placement:
    """Place `count` workers on as few nodes as possible, or as many as fit if that is fewer.

    The tightest node that suffices is preferred, which leaves the emptier ones for large jobs.
    """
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


def pack(offers: Iterable[tuple[SchedulerNode, int]], count: int) -> Placement:
    """Spread `count` workers over nodes, given how many fit on each.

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
