"""Time shoal's collectives beside MPICH's and Gloo's: `python -m benchmarks.collectives`.

The four sides are shoal over shared memory, shoal over TCP, MPICH and Gloo. They take turns in one
set of processes, so that a change in the machine's load affects all alike. A turn is a run of
back-to-back calls, timed on the slowest rank; the table has the median turn. Every side's result is
checked before each turn. Arrays are float32, but for the allreduces of 16-bit floats.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from benchmarks.support import loopback
from benchmarks.support.figures import print_figure, record
from shoal.util.units import format_size

OPERATIONS = ["allreduce", "broadcast", "allgather", "reduce_scatter"]
SIZES = [4, 4 << 10, 1 << 20, 64 << 20]
SIDES = ["shm", "tcp", "mpich", "gloo"]
HALVES = {  # MPICH has no 16-bit floats
    "dtypes": ["float16", "bfloat16"],
    "operations": ["allreduce"],
    "sizes": [8 << 20],
    "sides": ["shm", "tcp", "gloo"],
}
USUAL_RUNS = [(2, False), (3, False), (4, False), (2, True)]  # (ranks, with a busy process)


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, help="only this many, instead of the usual runs")
    parser.add_argument("--busy", action="store_true", help="with --ranks: beside a busy process")
    parser.add_argument("--operations", nargs="+", choices=OPERATIONS, default=OPERATIONS)
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES, help="bytes on each rank")
    parser.add_argument("--halves", action="store_true", help="only the sums of 16-bit floats")
    parser.add_argument("--turns", type=int, default=9)
    options = parser.parse_args(argv)
    loopback.enter()
    if options.halves or not options.ranks:
        ranks = options.ranks or 2
        for row in _measure(ranks, vars(options) | HALVES):
            _print_row(row, f"{row['dtype']}, {ranks} ranks", is_oversubscribed=False)
        if options.halves:
            return
    runs = [(options.ranks, options.busy)] if options.ranks else USUAL_RUNS
    for ranks, busy in runs:
        is_oversubscribed = busy or ranks > len(os.sched_getaffinity(0))
        plan = vars(options) | {"sides": SIDES, "dtypes": ["float32"]}
        if is_oversubscribed:  # MPICH spins, and would take minutes
            plan |= {"operations": ["allreduce"], "sides": ["shm", "tcp", "gloo"]}
        with _busy_process() if busy else nullcontext():
            rows = _measure(ranks, plan)
        for row in rows:
            _print_row(row, f"{ranks} ranks{' and a busy process' * busy}", is_oversubscribed)
            if (ranks, busy) == USUAL_RUNS[0] and not is_oversubscribed:
                record(point=row)


def _measure(ranks: int, plan: dict) -> list[dict]:
    with tempfile.TemporaryDirectory() as directory:
        script = str(Path(__file__).parent / "workers" / "collectives_rank.py")
        worker = [sys.executable, script, json.dumps(plan | {"directory": directory})]
        settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        subprocess.run(loopback.mpiexec(ranks) + worker, env=os.environ | settings, check=True)
        return json.loads(Path(directory, "rows.json").read_text())


@contextmanager
def _busy_process():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def _print_row(row: dict, setting: str, is_oversubscribed: bool) -> None:
    if row["dtype"] in HALVES["dtypes"]:
        targets = {("shm", "gloo"): 0.8, ("tcp", "gloo"): 0.8}
    elif is_oversubscribed:
        targets = {("shm", "gloo"): 0.5, ("tcp", "gloo"): 0.5}
    elif row["operation"] == "allreduce":
        targets = {("shm", "mpich"): 1.5 if row["bytes"] <= 4 else 1.0, ("tcp", "gloo"): 0.7}
    else:
        targets = {("shm", "mpich"): 1.5}
    for (ours, peer), target in targets.items():
        times = f"{ours} {row[ours] * 1e6:,.1f} / {peer} {row[peer] * 1e6:,.1f} µs"
        name = f"{row['operation']}, {format_size(row['bytes'])}, {setting}: {times}"
        print_figure(name, [row[ours] / row[peer]], below=target)


if __name__ == "__main__":
    main(sys.argv[1:])
