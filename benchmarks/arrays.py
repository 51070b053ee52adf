"""Time a large array against a real `shoal up`: `python -m benchmarks.arrays`.

Each round times other jobs' starts on an idle cluster, submits an array, and times them again while
the array waits. Its elements need the one GPU, so that the other jobs have room beside them.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Sequence

from benchmarks.controller import shoal_up
from benchmarks.support.figures import print_figure, print_ratio
from shoal import Client

CONFIG = "[nodes.n]\ncpus = 1000\ngpus = 1"
STARTS = 15


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args(argv)
    acknowledged, alone, beside = [], [], []
    with shoal_up(CONFIG) as cluster:
        client = cluster.client
        _start_time(client)  # to warm the caches
        for first in range(options.rounds):  # other indices each time, since a parse is cached
            alone.append(_start_time(client))
            start = time.perf_counter()
            indices = f"{first}-{first + options.elements - 1}"
            array = client.submit(["sleep", "600"], array=indices, gpus=1)
            acknowledged.append(time.perf_counter() - start)
            beside.append(_start_time(client))
            if client.status(array).array.counts["queued"] != options.elements - 1:
                sys.exit("the array did not wait while the other jobs were timed")
            client.cancel(array)
            client.wait(array)
    print_figure(f"an array of {options.elements:,} is acknowledged, s", acknowledged, below=1)
    print_figure("another job's start on an idle cluster, ms", [1000 * each for each in alone])
    print_ratio("  beside the waiting array, over that", beside, alone, below=1.25)


def _start_time(client: Client) -> float:
    """Return the median seconds from a call of `submit` to the start of the job's process."""
    delays = []
    for _ in range(STARTS):
        asked = time.time()
        client.wait(job := client.submit(["true"]))
        (started,) = (event for event in client.events(job) if event.type == "worker_started")
        delays.append(started.time - asked)
    return statistics.median(delays)


if __name__ == "__main__":
    main(sys.argv[1:])
