"""Which nodes a job's workers go on."""

from collections.abc import Iterable

from shoal.resources import Resources
from shoal.scheduler.state.records import Placement, SchedulerNode
from shoal.scheduler.state.resource_index import ResourceIndex


def place(by_available: ResourceIndex[SchedulerNode], size: Resources, count: int) -> Placement:
    """Room for `count` workers on as few nodes as possible, or all there is if that is less.

    The tightest node that will do is preferred, which leaves the emptier ones for large jobs.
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
    """Fill the nodes that take most, and put the remainder on the smallest that takes it whole."""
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
