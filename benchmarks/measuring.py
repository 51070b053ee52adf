"""The CPU time that measuring idle workers takes: `python -m benchmarks.measuring`.

The figure is that of the whole cluster, so it is an upper bound: it includes heartbeats and the
checks for frozen processes. `--against` gives the same for an earlier commit, and the difference.
"""

import argparse
import sys
import time
from collections.abc import Sequence

from benchmarks.controller import RunningCluster, cpu_seconds, shoal_up
from benchmarks.support.commits import BEFORE_MEASURING, source_at
from benchmarks.support.figures import print_figure

CONFIG = '[nodes.a]\ncpus = 10000\nmemory = "1GiB"\n'
IDLE_TIMEOUT = '[queues.default]\ncapacity = 100\nidle_timeout = "2h"\n'


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--settle", type=float, default=20, help="seconds to wait before that")
    parser.add_argument("--against", default=BEFORE_MEASURING, metavar="COMMIT")
    options = parser.parse_args(argv)
    with (
        source_at(options.against) as earlier,
        shoal_up(CONFIG + IDLE_TIMEOUT) as ours,
        shoal_up(CONFIG, source=earlier) as theirs,
    ):
        clusters = ours, theirs
        for cluster in clusters:
            _fill(cluster, options.workers)
        time.sleep(options.settle)
        before = [cpu_seconds(cluster.pid) for cluster in clusters]
        time.sleep(options.seconds)
        now, then = (
            100 * (cpu_seconds(cluster.pid) - start) / options.seconds
            for cluster, start in zip(clusters, before, strict=True)
        )
        if not all(job.usage.memory_bytes for job in ours.client.jobs(history=0)):
            sys.exit("some workers were not measured")
    print_figure(f"a cluster with {options.workers} idle workers, percent of a core", [now])
    print_figure(f"  at {options.against}, which measures nothing", [then])
    print_figure("  the difference", [now - then], below=1)


def _fill(cluster: RunningCluster, workers: int) -> None:
    for _ in range(workers):
        cluster.client.submit(["sleep", "3600"])
    while not all(j.workers and j.workers[0].pid for j in cluster.client.jobs(history=0)):
        time.sleep(0.2)


if __name__ == "__main__":
    main(sys.argv[1:])
