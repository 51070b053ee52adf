"""Serving every label in turn."""

from shoal.scheduler.books import Books
from shoal.scheduler.model import Allocation
from shoal.scheduler.serving import Pass


def dispatch(books: Books, now: float) -> list[Allocation]:
    """Grant all that may start. Each job's allocations come together, grouped by node."""
    by_job: dict[str, dict[str, list[Allocation]]] = {}
    is_open = True
    while is_open:
        is_open = False
        for pool in books.pools.values():
            if pool.sizes.items or pool.lends:
                for granted in Pass(books, pool, now).run().granted:
                    by_job.setdefault(granted.job, {}).setdefault(granted.node, []).append(granted)
                    # A job that has borrowed a label's nodes no longer reserves unlabelled ones.
                    is_open = is_open or pool.lends
    return [one for by_node in by_job.values() for group in by_node.values() for one in group]
