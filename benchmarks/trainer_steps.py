"""Time a step of the elastic Trainer beside the stock one: `python -m benchmarks.trainer_steps`.

The stock one runs DDP on Gloo under torchrun. Both train the same GPT-2 on the same batches, with
one thread a worker, and they take turns.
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


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--batches", type=int, default=4, help="in a step, over all workers")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--steps", type=int, default=20, help="timed in each turn")
    options = parser.parse_args(argv)
    if options.batches % options.workers:
        parser.error("the workers must divide the batches")
    if reason := loopback.why_unavailable():  # torch's store listens on every interface
        raise SystemExit(f"cannot make a network namespace for torch's store: {reason}")

    workers = options.workers
    print(f"GPT-2 of 3.7M parameters, {options.batches} batches of 256 tokens, {workers} workers")
    launchers = {
        "elastic": ["shoal", "run", "-n", f"{workers}:{workers}", "--", sys.executable],
        "stock": ["torch.distributed.run", f"--nproc-per-node={workers}"],
    }
    times: dict[str, list[float]] = {side: [] for side in launchers}
    for _ in range(options.turns):
        for side, launcher in launchers.items():
            times[side].append(1e3 * _median_step(options, side, launcher))
    for side, found in times.items():
        print_figure(f"a step of the {side} Trainer: ms", found)
    print_ratio("elastic Trainer / stock under torchrun", *times.values(), below=1.1)


def _median_step(options: argparse.Namespace, side: str, launcher: list[str]) -> float:
    with tempfile.TemporaryDirectory() as directory:
        plan = json.dumps(vars(options) | {"side": side, "directory": directory})
        worker = Path(__file__).parent / "workers" / "trainer_steps_rank.py"
        settings = {name: value for name, value in os.environ.items() if "SHOAL_" not in name}
        settings |= {"SHOAL_HOME": directory, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        command = loopback.confined([sys.executable, "-m", *launcher, str(worker), plan])
        done = subprocess.run(command, env=settings, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stdout + done.stderr)
        return statistics.median(json.loads(Path(directory, "seconds.json").read_text()))


if __name__ == "__main__":
    main(sys.argv[1:])
