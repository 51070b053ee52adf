"""The time to run `true`, against an earlier commit: `python -m benchmarks.starts`.

The sides take turns. A job follows the last at once, which reuses a supervisor, or after a pause.
CPU time is given too, as it suffers less from a busy machine. As root, a cluster with
run_as_user is a further side, with accounts that exist only in a mount namespace.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, chdir
from pathlib import Path

import shoal
from benchmarks.cluster import run_jobs, seconds
from benchmarks.controller import RunningCluster, cpu_seconds, shoal_up
from benchmarks.support import loopback
from benchmarks.support.commits import BEFORE_MEASURING, source_at
from benchmarks.support.figures import print_figure, print_ratio

TARGET = 1.2
PAUSE = 0.6  # longer than an idle supervisor waits
JOBS_IN_A_ROW = 20
ACCOUNTS = Path(__file__).parents[1] / "tests/support/accounts.py"

_Costs = dict[str, list[tuple[float, float]]]  # each side's seconds and CPU seconds, in each turn


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=21)
    parser.add_argument("--against", default=BEFORE_MEASURING, metavar="COMMIT")
    parser.add_argument("--user", help="an account for run_as_user, in place of one that is made")
    options = parser.parse_args(argv)
    if not options.user and os.geteuid() == 0 and not loopback.why_unavailable():
        inside = ["unshare", "--mount", "--propagation", "private", sys.executable, "-P", ACCOUNTS]
        again = [sys.executable, "-m", "benchmarks.starts", *argv, "--user", "ana"]
        sys.exit(subprocess.call(loopback.confined([*inside, *again])))
    with ExitStack() as stack:
        earlier = stack.enter_context(source_at(options.against))
        sides = {"before": shoal_up(source=earlier), "now": shoal_up()}
        if options.user:
            sides["run_as_user"] = shoal_up("[security]\nrun_as_user = true\n")
        clusters = {side: stack.enter_context(up) for side, up in sides.items()}
        if shared := clusters.get("run_as_user"):
            token = shared.client.add_token(options.user)
            shared.client = stack.enter_context(shoal.Client(shared.address, token))
        with chdir("/"):  # which any account may enter
            _report("in a row", _on_clusters(clusters, options.turns, JOBS_IN_A_ROW, 0))
            _report("after a pause", _on_clusters(clusters, options.turns, 1, PAUSE))
        _report("without a cluster", _alone(earlier, options.turns))


def _on_clusters(
    clusters: dict[str, RunningCluster], turns: int, jobs: int, pause: float
) -> _Costs:
    costs: _Costs = {side: [] for side in clusters}
    for _ in range(turns + 1):
        for side, cluster in clusters.items():
            time.sleep(pause)
            before, began = cpu_seconds(cluster.pid), time.perf_counter()
            for _ in range(jobs):
                run_jobs(cluster.client, 1)
            took = time.perf_counter() - began
            costs[side].append((took / jobs, (cpu_seconds(cluster.pid) - before) / jobs))
    return costs


def _alone(earlier: Path, turns: int) -> _Costs:
    def used() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    def run(variables: dict[str, str]) -> tuple[float, float]:
        command, before = [sys.executable, "-m", "shoal", "run", "--", "true"], used()
        return seconds(lambda: subprocess.run(command, env=variables, check=True)), used() - before

    costs: _Costs = {"before": [], "now": []}
    with tempfile.TemporaryDirectory() as home:
        variables = os.environ | {"SHOAL_HOME": home, "SHOAL_ADDRESS": ""}
        for _ in range(turns + 1):
            costs["before"].append(run(variables | {"PYTHONPATH": str(earlier)}))
            costs["now"].append(run(variables))
    return costs


def _report(how: str, costs: _Costs) -> None:
    # The first turn warms the caches.
    (then, then_cpu), sides = zip(*costs.pop("before")[1:], strict=True), costs.items()
    print_figure(f"`true` {how}, at the earlier commit, ms", [each * 1000 for each in then])
    for side, turns in sides:
        took, cpu = zip(*turns[1:], strict=True)
        print_ratio(f"  {side} / earlier", took, then, below=TARGET)
        # Means, since /proc rounds the time of ended children to a tick.
        print_figure("    in CPU time", [statistics.mean(cpu) / statistics.mean(then_cpu)])


if __name__ == "__main__":
    main(sys.argv[1:])
