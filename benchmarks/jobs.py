"""Time the recovery from a killed worker, and an empty job: `python -m benchmarks.jobs`.

The stall is that of `examples/demo.py`, with each worker the victim in turn. The empty job is run
by shoal and by torchrun in alternation, after one run each to warm the caches.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import loopback
from benchmarks.figures import print_figure
from examples import demo

STALL_TARGET = 0.5
LAUNCH_TARGET = 1.5
LAUNCHERS = {
    "shoal": ["shoal", "run", "--", "true"],
    "torchrun": ["torch.distributed.run", "--standalone", "--no-python", "true"],
}


def main(argv: Sequence[str] = ()) -> dict[str, list[float]]:
    """Print the figures, and return the seconds of every trial."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=8)
    parser.add_argument("--launches", type=int, default=7)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    if min(options.kills, options.launches) < 1:
        parser.error("--kills and --launches must be 1 or more")
    if options.inside:
        print(json.dumps(_time_launches(list(LAUNCHERS), options.launches)))
        return {}

    stalls = _time_stalls(options.kills)
    launches = _time_launches_beside_torchrun(options.launches)
    print(f"seconds on {len(os.sched_getaffinity(0))} cores: median (least to most)")
    print_figure("SIGKILL to the next finished round", stalls, below=STALL_TARGET)
    print_figure("shoal run -- true", launches["shoal"], below=LAUNCH_TARGET)
    if "torchrun" in launches:
        print_figure("torchrun --standalone --no-python true", launches["torchrun"])
        ratio = statistics.median(launches["shoal"]) / statistics.median(launches["torchrun"])
        print_figure("shoal/torchrun", [ratio])
    return {"stall": stalls, **launches}


def _time_stalls(kills: int) -> list[float]:
    undisturbed = demo.train_alone()
    outcomes = [demo.train_and_kill(victim=kill % demo.WORKERS) for kill in range(kills)]
    if any(outcome.printed != undisturbed for outcome in outcomes):
        sys.exit("a killed worker changed the result")
    return [outcome.stall for outcome in outcomes]


def _time_launches_beside_torchrun(turns: int) -> dict[str, list[float]]:
    has_torch = importlib.util.find_spec("torch") is not None
    if obstacle := loopback.why_unavailable() if has_torch else "torch is not installed":
        print(f"torchrun is skipped; it runs only in a loopback-only namespace: {obstacle}")
        return _time_launches(["shoal"], turns)
    # Both sides run inside, so that neither is charged for making the namespace.
    inside = [sys.executable, "-m", "benchmarks.jobs", "--inside", "--launches", str(turns)]
    return json.loads(
        subprocess.check_output(loopback.confined(inside), cwd=Path(__file__).parents[1])
    )


def _time_launches(sides: list[str], turns: int) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {side: [] for side in sides}
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"SHOAL_HOME": folder, "TMPDIR": folder}
        environment.pop("SHOAL_ADDRESS", None)
        # Otherwise torchrun would be charged for looking up a hostname with no DNS in reach.
        environment["PET_LOCAL_ADDR"] = "127.0.0.1"
        for _ in range(turns + 1):
            for side in sides:
                command = [sys.executable, "-m", *LAUNCHERS[side]]
                start = time.perf_counter()
                run = subprocess.run(command, env=environment, capture_output=True, text=True)
                seconds[side].append(time.perf_counter() - start)
                if run.returncode:
                    sys.exit(f"{side} failed:\n{run.stderr}")
    return {side: trials[1:] for side, trials in seconds.items()}


if __name__ == "__main__":
    main(sys.argv[1:])
