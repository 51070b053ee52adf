"""Compare the collective algorithms between hosts: `python -m benchmarks.between_hosts`.

Four hosts are network namespaces, 1 ms apart at 1 Gbit/s. At each size, the algorithm that shoal
chooses takes turns with each of those that it could have used, and every result is checked.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Sequence
from time import perf_counter
from unittest import mock

import numpy as np

from benchmarks.support import loopback
from benchmarks.support.figures import print_figure
from benchmarks.support.network import SimulatedNetwork, address
from shoal.collective import Communicator, Endpoint, Interrupt, Listener, connect

SIZES = [16 << 10, 96 << 10, 256 << 10, 1 << 20, 4 << 20]
NEVER = 1 << 40
# Thresholds under `shoal.collective`, which are patched to force each algorithm.
_RING = "algorithms.large_messages._RING_BYTES_PER_HOST"
_SMALL = "algorithms.mesh_collectives.SMALL_BYTES"
_CHAIN, _PIECE = "transport.mesh.CHAIN_BYTES", "transport.mesh.PIPELINE_BYTES"
VARIANTS = {
    "allreduce": {
        "chosen": {},
        "tree": {_RING: NEVER},
        "ring": {_RING: 0, _SMALL: 0},
    },
    "broadcast": {
        "chosen": {},
        "tree": {_CHAIN: NEVER},
        "chain": {_CHAIN: 0, _SMALL: 0},
        "chain, not pipelined": {_CHAIN: 0, _SMALL: 0, _PIECE: NEVER},
    },
}


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=4)
    parser.add_argument("--delay", type=float, default=0.001, help="seconds, one way")
    parser.add_argument("--gbits", type=float, default=1.0)
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    if options.rank is not None:
        _run_rank(options)
        return
    loopback.enter()
    network = SimulatedNetwork(options.hosts, options.delay, options.gbits * 1e9 / 8)
    command = [sys.executable, "-m", "benchmarks.between_hosts", *argv, "--rank"]
    ranks = [
        subprocess.Popen(
            [*prefix, *command, str(rank)], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        for rank, prefix in enumerate(network.command_prefixes)
    ]
    ports = [int(rank.stdout.readline()) for rank in ranks]
    for rank in ranks:
        rank.stdin.write(json.dumps(ports).encode())
        rank.stdin.close()
    network.forward_packets(ranks)
    if any(rank.returncode for rank in ranks):
        sys.exit("a rank failed")
    for operation, size, seconds in json.load(ranks[0].stdout):
        chosen = seconds.pop("chosen")
        others = ", ".join(f"{name} {1e3 * each:.1f}" for name, each in seconds.items())
        name = f"{operation}, {size >> 10} KiB: {1e3 * chosen:.1f} ms over the best of {others}"
        print_figure(name, [chosen / min(seconds.values())])


def _run_rank(options: argparse.Namespace) -> None:
    listener = Listener(address(options.rank), b"between hosts", shared_memory=False)
    print(listener.endpoint.port, flush=True)
    peers = [Endpoint(address(n), port, "") for n, port in enumerate(json.load(sys.stdin))]
    mesh = connect(listener, options.rank, peers, generation=0, interrupt=Interrupt(), timeout=120)
    world, rows = Communicator(mesh), []
    for operation, variants in VARIANTS.items():
        for size in options.sizes:
            turns = [
                {name: _time(world, operation, size, changes) for name, changes in variants.items()}
                for _ in range(options.turns)
            ]
            rows.append(
                [operation, size, {n: statistics.median(t[n] for t in turns) for n in variants}]
            )
    print(json.dumps(rows))


def _time(world: Communicator, operation: str, size: int, changes: dict[str, int]) -> float:
    """Return the seconds that one collective takes with the constants in `changes` patched.

    The time runs from the last rank's start to the last rank's end. The hosts share one clock.
    """
    ramp = np.arange(size // 4, dtype=np.int32)
    a, expected = ramp * (world.rank + 1), ramp
    if operation == "allreduce":
        expected = ramp * sum(range(world.size + 1))
    for name, value in changes.items():
        mock.patch(f"shoal.collective.{name}", value).start()
    start = perf_counter()
    getattr(world, operation)(a)
    end = perf_counter()
    mock.patch.stopall()
    if not np.array_equal(a, expected):
        sys.exit(f"{operation} of {size} bytes went wrong")
    latest_start, latest_end = world.allreduce(np.array([start, end]), "max")
    return latest_end - latest_start


if __name__ == "__main__":
    main(sys.argv[1:])
