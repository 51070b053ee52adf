"""Time each page of the dashboard with 10,000 waiting jobs: `python -m benchmarks.dashboard`.

The jobs have no names and no two commands alike, which is the hardest case for a search. Then they
are cancelled, so that the same pages are timed over as many finished jobs. The peer is the API's
list of all the waiting jobs. The controller's CPU time holds on a busy machine too.
"""

import argparse
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil

from benchmarks.controller import shoal_up
from benchmarks.support.figures import print_figure, print_ratio

TARGET = 0.3
CONFIG = '[nodes.n1]\ncpus = 1\nmemory = "4GiB"\n'
SEARCHES = ["/jobs?q=train", "/jobs?q=python", "/jobs?q=absent"]


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args(argv)
    count = arguments.jobs
    with shoal_up(CONFIG) as cluster, httpx.Client(trust_env=False, timeout=60) as http:
        client, controller = cluster.client, psutil.Process(cluster.pid)
        http.headers["Authorization"] = f"Bearer {(cluster.home / 'token').read_text().strip()}"

        def get(path: str) -> tuple[float, float]:
            start, cpu = time.perf_counter(), sum(controller.cpu_times()[:2])
            http.get(cluster.address + path).raise_for_status()
            return time.perf_counter() - start, sum(controller.cpu_times()[:2]) - cpu

        def measure(path: str, **target: float) -> Sequence[float]:
            wall, cpu = zip(*(get(path) for _ in range(arguments.rounds)), strict=True)
            print_figure(f"  {path}, s", wall, **target)
            print_figure("    CPU time, s", cpu)
            return wall

        def submit(seed: int) -> str:
            return client.submit(["python", "-u", "train.py", f"--seed={seed}"], time_limit="1h")

        running = client.submit(["sleep", "3600"], time_limit="2h")  # it fills the node
        with ThreadPoolExecutor(16) as pool:
            last = max(pool.map(submit, range(count)), key=int)
        array = client.submit(["true"], array=f"1-{count}")
        print(f"{count:,} waiting jobs, and an array of as many elements")
        paths = [
            *("/", "/jobs", f"/jobs?state=queued&skip={count}", f"/jobs?q={last}", *SEARCHES),
            *(f"/jobs/{job}" for job in (running, last, array, f"{array}_{count}")),
            *("/nodes", "/nodes/n1", "/usage", "/docs", "/plots/queues"),
        ]
        times = {path: measure(path, below=TARGET) for path in paths}
        print_ratio("  /jobs, over the API's list", times["/jobs"], measure("/api/v1/jobs"))
        client.cancel(state="queued")
        print(f"{count:,} finished jobs")
        for path in "/", "/jobs", "/jobs?state=failed", *SEARCHES:
            measure(path, below=TARGET)


if __name__ == "__main__":
    main(sys.argv[1:])
