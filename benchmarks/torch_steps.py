"""Time a training step beside DDP's and a plain loop's: `python -m benchmarks.torch_steps`.

On several workers the sides are `shoal.torch.Run`, `shoal.torch.train`, DDP on the shoal backend
and DDP on Gloo. All train the same model on the same micro-batches, and DDP accumulates them under
`no_sync`, in its buckets. One gang runs all four, and they take turns. Then, under plain `python`,
`Run` takes turns with a loop that accumulates the same `DataLoader`'s batches.

The models are a large MLP, whose steps go to passes over its gradients, and a small conv net, where
the fixed costs of a batch and of a step show. For peak memory, each side trains the MLP in a gang
of its own.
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
from benchmarks.support.figures import print_figure, print_ratio

MODELS = {"mlp": "MLP", "conv": "conv net"}
SIDES = {
    "run": "Run",
    "train": "train",
    "shoal": "DDP on shoal",
    "gloo": "DDP on Gloo",
    "plain": "a plain loop",
}
# The most time that each side may take, over that of the last, which is its peer.
IN_A_GANG = {"run": 1.05, "train": 1.0, "shoal": 1.0, "gloo": None}
ALONE = {"run": 1.1, "plain": None}
_MEMORY_BESIDE_DDP = 2, 8  # partitions


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batch", type=int, default=128, help="rows in a step, over all workers")
    parser.add_argument("--partitions", nargs="*", type=int, default=[2, 8], help="to time")
    parser.add_argument("--memory", nargs="*", type=int, default=[2, 8, 32, 128], help="partitions")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--steps", type=int, default=6, help="of the MLP, timed in each turn")
    parser.add_argument("--only", choices=["gang", "alone"], help="where to time")
    parser.add_argument("--tcp", action="store_true", help="turn shared memory off")
    options = parser.parse_args(argv)
    if any(n % options.workers or options.batch % n for n in options.partitions + options.memory):
        parser.error("the workers must divide the partitions, and those the batch")
    if reason := loopback.why_unavailable():  # torch's store listens on every interface
        raise SystemExit(f"cannot make a network namespace for torch's store: {reason}")

    cores = len(os.sched_getaffinity(0))
    print(f"AdamW, {options.batch} rows, {options.workers} workers, {cores} cores")
    for model in options.models if options.partitions else ():
        if options.only != "alone":
            _print_times(options, model, IN_A_GANG, options.workers)
        if options.only != "gang":
            _print_times(options, model, ALONE, None)
    for partitions in options.memory:
        has_peer = partitions in _MEMORY_BESIDE_DDP
        sides = IN_A_GANG if has_peer else ("run", "train")
        peaks = {side: _print_memory(options, side, partitions) for side in sides}
        for side in ("run", "train") if has_peer else ():
            name = f"peak memory in the steps, {partitions} partitions: {SIDES[side]} / DDP on Gloo"
            print_figure(name, [peaks[side] / peaks["gloo"]], below=1.15)


def _print_times(
    options: argparse.Namespace, model: str, targets: dict[str, float | None], workers: int | None
) -> None:
    ranks = _run_workers(options, workers, model=model, sides=list(targets))
    *ours, peer = targets
    where = f"{workers} workers" if workers else "alone"
    for partitions in options.partitions:
        case = f"{MODELS[model]}, {where}, {partitions} partitions"
        ms = {}
        for side in targets:
            turns = zip(*(rank["seconds"][f"{side} {partitions}"] for rank in ranks), strict=True)
            ms[side] = [1e3 * max(map(statistics.median, turn)) for turn in turns]
            print_figure(f"{case}, ms: {SIDES[side]}", ms[side])
        for side in ours:
            name = f"{case}: {SIDES[side]} / {SIDES[peer]}"
            print_ratio(name, ms[side], ms[peer], below=targets[side])


def _print_memory(options: argparse.Namespace, side: str, partitions: int) -> int:
    """Print the peak memory of a side's workers, and return the highest in the steps."""
    name = f"{SIDES[side]}, {partitions} partitions"
    brief = {"partitions": [partitions], "turns": 1, "steps": 1}
    ranks = _run_workers(options, options.workers, model="mlp", sides=[side], **brief)
    stepping, whole = ([f"{rank[key] / 1024:.0f}" for rank in ranks] for key in ("steps", "all"))
    print(
        f"{name + ': peak MiB by worker':56} {' '.join(stepping)} in the steps, "
        f"{' '.join(whole)} with the last checkpoint",
        flush=True,
    )
    return max(rank["steps"] for rank in ranks)


def _run_workers(options: argparse.Namespace, workers: int | None, **changes: object) -> list[dict]:
    """Run a gang, or plain `python` if `workers` is None, and return each process's figures."""
    with tempfile.TemporaryDirectory() as directory:
        plan = json.dumps(vars(options) | changes | {"directory": directory})
        launch = [sys.executable, "-m", "shoal", "run", "-n", str(workers), "--"] if workers else []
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
        paths = (Path(directory, f"rank-{rank}.json") for rank in range(workers or 1))
        return [json.loads(path.read_text()) for path in paths]


if __name__ == "__main__":
    main(sys.argv[1:])
