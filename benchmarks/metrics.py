"""The cost of `shoal.log`, and a job's page with a million values: `python -m benchmarks.metrics`.

A real job logs the values, under one name and under the most names that a job may have. The peer
for a call is a line of JSON that is written to a file, as a script without shoal would.
"""

import argparse
import sys
import time
from collections.abc import Sequence

import httpx

from benchmarks.controller import RunningCluster, shoal_up
from benchmarks.support.figures import print_figure
from shoal.records.metrics import MAX_NAMES

SCRIPT = """
import json, math, sys, tempfile, time, shoal
names, steps = [f"layer{i}/norm" for i in range(int(sys.argv[1]))], int(sys.argv[2])
def timed(log):
    start = time.perf_counter()
    for step in range(steps):
        log(dict.fromkeys(names, math.sin(step / 100)), step=step)
    return time.perf_counter() - start
with tempfile.TemporaryFile("w", buffering=1) as file:
    theirs = timed(lambda values, step: print(json.dumps([step, values]), file=file))
print(timed(shoal.log), theirs)
"""


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--values", type=int, default=1_000_000)
    parser.add_argument("--trials", type=int, default=9)
    options = parser.parse_args(argv)
    with shoal_up("[nodes.a]\ncpus = 1\n") as cluster:
        for names in (1, 10, MAX_NAMES):
            _measure(cluster, names, options.values // names, options.trials)


def _measure(cluster: RunningCluster, names: int, steps: int, trials: int) -> None:
    client = cluster.client
    job = client.wait(client.submit([sys.executable, "-c", SCRIPT, str(names), str(steps)]))
    series = client.metrics(job.id).values()
    if [each.steps[-1] for each in series] != [steps - 1] * names:
        sys.exit(f"not all was logged: {client.logs(job.id)}")
    ours, theirs = map(float, client.logs(job.id).split())
    print_figure(
        f"{names} names, {steps} steps: microseconds a value", [1e6 * ours / names / steps]
    )
    print_figure("  as a ratio to a line of JSON in a file", [ours / theirs])
    print_figure("  points stored", [sum(len(each.steps) for each in series)])
    headers = {"Authorization": f"Bearer {(cluster.home / 'token').read_text().strip()}"}
    with httpx.Client(base_url=cluster.address, headers=headers, trust_env=False) as http:
        for name, path, target in [
            ("its page", f"/jobs/{job.id}", 0.3),
            ("the plots on its page", f"/plots/jobs/{job.id}/metrics", 0.3),
            ("all of its series from the API", f"/api/v1/jobs/{job.id}/metrics", None),
        ]:
            seconds = [_seconds(http, path) for _ in range(trials)]
            print_figure(f"  {name}, seconds", seconds, below=target)


def _seconds(http: httpx.Client, path: str) -> float:
    start = time.perf_counter()
    http.get(path).raise_for_status()
    return time.perf_counter() - start


if __name__ == "__main__":
    main(sys.argv[1:])
