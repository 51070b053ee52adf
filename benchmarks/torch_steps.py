"""Time a training step beside DDP's on Gloo: `python -m benchmarks.torch_steps`.

The sides are `shoal.torch.train`, DDP on Gloo, and DDP on the shoal backend. All train the same
model on the same micro-batches, and DDP accumulates them under `no_sync`, in its buckets. One gang
runs all three, and they take turns. For peak memory, each side then gets a gang of its own.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.support import loopback
from benchmarks.support.figures import print_figure

SIDES = {"train": "shoal.torch.train", "shoal": "DDP on shoal", "gloo": "DDP on Gloo"}


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--batch", type=int, default=128, help="rows in a step, over all workers")
    parser.add_argument("--partitions", nargs="*", type=int, default=[2, 8], help="to time")
    parser.add_argument("--memory", nargs="*", type=int, default=[2, 8, 32, 128], help="partitions")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--steps", type=int, default=6, help="timed in each turn")
    parser.add_argument("--tcp", action="store_true", help="turn shared memory off")
    options = parser.parse_args(argv)
    if any(n % options.workers or options.batch % n for n in options.partitions + options.memory):
        parser.error("the workers must divide the partitions, and those the batch")
    if reason := loopback.why_unavailable():  # torch's store listens on every interface
        raise SystemExit(f"cannot make a network namespace for torch's store: {reason}")

    cores = len(os.sched_getaffinity(0))
    print(
        f"10.5M parameters, AdamW, {options.batch} rows, {options.workers} workers, {cores} cores"
    )
    if options.partitions:
        _print_times(options)
    for partitions in options.memory:
        for side, name in SIDES.items():
            if side == "train" or partitions in options.partitions:
                _print_memory(options, side, f"{name}, {partitions} partitions", partitions)


def _print_times(options: argparse.Namespace) -> None:
    ranks = _run_gang(options, sides=list(SIDES))
    for partitions in options.partitions:
        seconds = {}
        for side, name in SIDES.items():
            turns = zip(*(rank["seconds"][f"{side} {partitions}"] for rank in ranks), strict=True)
            seconds[side] = [max(map(statistics.median, turn)) for turn in turns]
            print_figure(f"{name}, {partitions} partitions: ms", [1e3 * s for s in seconds[side]])
        for side in ("train", "shoal"):
            ratios = [a / b for a, b in zip(seconds[side], seconds["gloo"], strict=True)]
            print_figure(f"{SIDES[side]} / Gloo, {partitions} partitions", ratios, below=1.0)


def _print_memory(options: argparse.Namespace, side: str, name: str, partitions: int) -> None:
    ranks = _run_gang(options, sides=[side], partitions=[partitions], turns=1, steps=1)
    stepping, whole = ([f"{rank[key] / 1024:.0f}" for rank in ranks] for key in ("steps", "all"))
    print(
        f"{name + ': peak MiB by worker':56} {' '.join(stepping)} in the steps, "
        f"{' '.join(whole)} with the last checkpoint",
        flush=True,
    )


def _run_gang(options: argparse.Namespace, **changes: object) -> list[dict]:
    with tempfile.TemporaryDirectory() as directory:
        plan = json.dumps(vars(options) | changes | {"directory": directory})
        launch = [sys.executable, "-m", "shoal", "run", "-n", str(options.workers), "--"]
        worker = [
            sys.executable,
            str(Path(__file__).parent / "workers" / "torch_steps_rank.py"),
            plan,
        ]
        settings = {name: value for name, value in os.environ.items() if "SHOAL_" not in name}
        settings |= {"SHOAL_HOME": directory, "GLOO_SOCKET_IFNAME": "lo"}
        settings |= {"SHOAL_TRANSPORT": "tcp"} if options.tcp else {}
        command = loopback.confined(launch + worker)
        done = subprocess.run(command, env=settings, stderr=subprocess.PIPE, text=True)
        if done.returncode:
            raise SystemExit(done.stderr)
        paths = (Path(directory, f"rank-{rank}.json") for rank in range(options.workers))
        return [json.loads(path.read_text()) for path in paths]


if __name__ == "__main__":
    main(sys.argv[1:])
