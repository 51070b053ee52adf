"""Time `shoal simulate`, start to exit: `python -m benchmarks.simulate`.

The recorded traces are read from `../shared/cases/traces`, and left out if that is absent. The
generated trace asks for twice what its 64 CPUs can do, so that thousands of jobs wait. Its first
half is replayed too, to show whether a longer queue makes each job cost more.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.support.figures import print_figure, print_ratio

TARGET = 10
JOBS = 10_000
PROJECT = Path(__file__).parents[1]
TRACES = PROJECT.parent / "shared" / "cases" / "traces"
EXAMPLES = PROJECT / "examples" / "simulate"
CONFIGS = {
    "seth": "[nodes.n]\ncpus = 2\ncount = 120\n",
    "alibaba": (
        "[queues.LS]\ncapacity = 70\n[queues.BE]\ncapacity = 30\n"
        '[nodes.n]\ncpus = 96\nmemory = "768G"\ngpus = 8\ncount = 6\n'
    ),
    "small": "[nodes.n]\ncpus = 8\ncount = 8\n",
}


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=3)
    options = parser.parse_args(argv)
    if options.trials < 1:
        parser.error("give at least 1 trial")
    print(f"processor time of the whole command, in seconds for each {JOBS:,} jobs")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for config, text in CONFIGS.items():
            (directory / config).with_suffix(".toml").write_text(text)
        if TRACES.is_dir():
            for replay, arguments in _recorded(directory).items():
                print_figure(replay, _time(options.trials, *arguments), below=TARGET)
        else:
            print(f"{TRACES} is absent, so the recorded traces are left out")
        whole, half = (
            _time(options.trials, _generate(directory, jobs), directory / "small.toml")
            for jobs in (JOBS, JOBS // 2)
        )
        print_figure(f"{JOBS:,} generated jobs, of which thousands wait", whole, below=TARGET)
        print_ratio("  for each job, over that of the first half", whole, half)


def _recorded(directory: Path) -> dict[str, list[Path | str]]:
    """Return the arguments of each replay of a recorded trace: trace, config and other flags."""
    itp, pods = TRACES / "itp-cluster02.csv", TRACES / "alibaba-2023-pods.csv"
    borrowing, alibaba = EXAMPLES / "borrowing.toml", directory / "alibaba.toml"
    return {
        "ITP, fixed halves": [itp, EXAMPLES / "fixed.toml"],
        "ITP, borrowing": [itp, borrowing],
        "ITP, borrowing and elastic": [itp, borrowing, "--mode", "elastic"],
        "HPC2N Seth, 20 workers in the mean job": [
            TRACES / "hpc2n-seth.swf",
            directory / "seth.toml",
        ],
        "Alibaba, on 6 nodes": [pods, alibaba],
        "Alibaba, on its own nodes": [pods, alibaba, "--nodes", TRACES / "alibaba-2023-nodes.csv"],
    }


def _generate(directory: Path, jobs: int) -> Path:
    rng, now, lines = random.Random(0), 0.0, ["submit,duration,workers"]
    for _ in range(jobs):
        now += rng.expovariate(1 / 20)
        duration, workers = 1 + rng.expovariate(1 / 600), rng.choice([1, 1, 1, 2, 2, 4, 8, 16])
        lines.append(f"{now:.0f},{duration:.0f},{workers}")
    path = directory / f"{jobs}.csv"
    path.write_text("\n".join(lines))
    return path


def _time(trials: int, trace: Path | str, config: Path | str, *more: Path | str) -> list[float]:
    command = [sys.executable, "-m", "shoal", "simulate", trace, "--config", config, *more]
    figures = []
    for _ in range(trials):
        before = _seconds_of_children()
        run = subprocess.run([*command, "--json"], capture_output=True, text=True)
        seconds = _seconds_of_children() - before
        if run.returncode:
            sys.exit(f"the replay of {trace} failed:\n{run.stderr}")
        outcome = json.loads(run.stdout)
        # A few of Alibaba's pods are larger than any of the 6 nodes, and are refused.
        if outcome["completed"] < 0.999 * outcome["jobs"]:
            sys.exit(f"jobs of {trace} did not complete: {outcome['not_completed']}")
        figures.append(seconds * JOBS / outcome["completed"])
    return figures


def _seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    main(sys.argv[1:])
