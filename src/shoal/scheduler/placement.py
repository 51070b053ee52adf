"""Which nodes a job's workers go on."""

from collections.abc import Iterable

from shoal.resources import Resources
from shoal.scheduler.shelves import Shelves
from shoal.scheduler.state import Node, Places, count_in


def place(rooms: Shelves[Node], size: Resources, count: int) -> Places:
    """Room for `count` workers on as few nodes as possible, or all there is if that is less.

    The tightest node that will do is preferred, which leaves the emptier ones for large jobs.
    """
    for room in rooms.covering(size.times(count) if count > 1 else size):
        return {next(iter(rooms.items[room])): count}
    if count == 1:
        return {}
    offers: list[tuple[Node, int]] = []
    for room in rooms.covering(size):
        fits = count_in(size, room)
        enough = range(count // fits + 1)
        offers += [(node, fits) for node, _ in zip(rooms.items[room], enough, strict=False)]
    return pack(offers, count)


def pack(offers: Iterable[tuple[Node, int]], count: int) -> Places:
    """Fill the nodes that take most, and put the remainder on the smallest that takes it whole."""
    ranked = sorted(offers, key=lambda offer: -offer[1])
    places: Places = {}
    for at, (node, fits) in enumerate(ranked):
        if fits >= count:
            last, _ = min((o for o in ranked[at:] if o[1] >= count), key=lambda offer: offer[1])
            places[last] = count
            break
        if fits:
            places[node] = fits
            count -= fits
    return places
