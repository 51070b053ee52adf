"""Time jobs through a real `shoal up` and `shoal.Client`: `python -m benchmarks.cluster`.

The cluster is this machine as detected. Beside each job, the same command is run as a plain
subprocess, which is the floor for any scheduler.
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

import psutil

import shoal
from benchmarks.controller import shoal_up
from benchmarks.support.figures import print_figure


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--idle", type=float, default=20, help="seconds to watch the idle cluster")
    options = parser.parse_args(argv)
    with shoal_up() as cluster:
        client = cluster.client
        pairs = [
            (seconds(lambda: run_jobs(client, 1)), seconds(lambda: subprocess.run(["true"])))
            for _ in range(51)
        ]
        ours, bare = zip(*pairs[1:], strict=True)
        print_figure("`true`, submission to finished, ms", [s * 1000 for s in ours], below=100)
        print_figure(
            "  over a bare subprocess", [statistics.median(ours) / statistics.median(bare)]
        )
        rate = options.jobs / seconds(lambda: run_jobs(client, options.jobs))
        print_figure(f"{options.jobs:,} such jobs, finished a second", [rate], above=50)
        print_figure("idle, percent of a core", [_idle_share(cluster.pid, options.idle)], below=1)
        job = client.submit(["sh", "-c", "yes | head -c 500000000"])
        client.wait(job)
        tails = [seconds(lambda: client.logs(job, tail=20)) * 1000 for _ in range(5)]
        print_figure("last 20 lines of a 500 MB log, ms", tails, below=1000)
        whole = seconds(lambda: sum(map(len, client.stream_logs(job))))
        print_figure("all of that log, MB a second", [500 / whole])


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def run_jobs(client: shoal.Client, count: int) -> None:
    for job in [client.submit(["true"]) for _ in range(count)]:
        if (ended := client.wait(job)).state != "succeeded":
            sys.exit(f"job {job} {ended.state}: {ended.reason}")


def _idle_share(controller: int, duration: float) -> float:
    """Return the percent of a core that the controller and its descendants use while idle."""
    root = psutil.Process(controller)
    processes = [root, *root.children(recursive=True)]

    def used() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before = used()
    time.sleep(duration)
    return 100 * (used() - before) / duration


if __name__ == "__main__":
    main(sys.argv[1:])
