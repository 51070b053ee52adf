"""Time the recovery from a killed worker, and an empty job: `python -m benchmarks.jobs`.

The stall is that of `examples/demo.py`, with each worker the victim in turn. The empty job is run
by shoal and by torchrun in alternation, after one run each to warm the caches.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

from benchmarks.support import loopback
from benchmarks.support.figures import print_figure, print_ratio
from examples import demo

STALL_TARGET = 0.5
LAUNCH_TARGET = 1.5
LAUNCHERS = {
    "shoal": ["shoal", "run", "--", "true"],
    "torchrun": ["torch.distributed.run", "--standalone", "--no-python", "true"],
}


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=8)
    parser.add_argument("--launches", type=int, default=7)
    options = parser.parse_args(argv)
    loopback.enter()  # torchrun's store listens on every interface
    stalls = _time_stalls(options.kills)
    print_figure("the demo, SIGKILL to the next finished step, s", stalls, below=STALL_TARGET)
    launches = _time_launches(list(LAUNCHERS), options.launches)
    print_figure("shoal run -- true, s", launches["shoal"], below=LAUNCH_TARGET)
    print_figure("torchrun --standalone --no-python true, s", launches["torchrun"])
    print_ratio("shoal / torchrun", launches["shoal"], launches["torchrun"])


def _time_stalls(kills: int) -> list[float]:
    undisturbed = demo.train_alone()
    outcomes = [demo.train_and_kill(victim=kill % demo.WORKERS) for kill in range(kills)]
    if any(outcome.printed != undisturbed for outcome in outcomes):
        sys.exit("a killed worker changed the result")
    return [outcome.stall for outcome in outcomes]


def _time_launches(sides: list[str], turns: int) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {side: [] for side in sides}
    with tempfile.TemporaryDirectory() as directory:
        environment = os.environ | {"SHOAL_HOME": directory, "TMPDIR": directory}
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
