"""Ranks as threads of the test's process, joined by real sockets and shared memory."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from support.ranks import PATIENCE, SECRET

from shoal.collective import Interrupt, Listener, connect
from shoal.collective.algorithms.reduction_order import PartitionRange


def on_hosts(hosts, function):
    """Call `function(mesh, interrupt)` on a rank for each number in `hosts`; return the results."""
    listeners = [Listener(f"127.0.0.{2 + host}", SECRET, shared_memory=True) for host in hosts]
    peers = [listener.endpoint for listener in listeners]

    def run(rank):
        interrupt = Interrupt()
        options = {"generation": 0, "interrupt": interrupt, "timeout": PATIENCE}
        with (
            closing(listeners[rank]),
            closing(connect(listeners[rank], rank, peers, **options)) as mesh,
        ):
            assert len(mesh.hosts) == len(set(hosts))
            return function(mesh, interrupt)

    with ThreadPoolExecutor(len(hosts)) as pool:
        return list(pool.map(run, range(len(hosts))))


def plain_tree(values, combine, span=None):
    """Return the values' total by the definition of the fixed order."""
    span = span or PartitionRange(0, len(values))
    if span.stop - span.start == 1:
        return values[span.start]
    return combine(*(plain_tree(values, combine, half) for half in span.halves()))
