"""Time shoal's collectives beside MPICH's and Gloo's: `python -m benchmarks.collectives`.

One set of processes holds all four sides, and they take turns, so that a change in the machine's
load falls on all alike. A turn is a run of back-to-back calls, timed on the slowest rank; the table
has the median turn. Every side's result is checked before each turn.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from benchmarks import loopback

OPERATIONS = ["allreduce", "broadcast", "allgather", "reduce_scatter"]
SIZES = [4, 4 << 10, 1 << 20, 64 << 20]
SIDES = ["shm", "tcp", "mpich", "gloo"]
RATIOS = [("shm", "mpich"), ("shm", "gloo"), ("tcp", "gloo")]


def main(argv: Sequence[str] = ()) -> list[dict]:
    """Print the table, and return its rows: operation, bytes, and each side's seconds per call."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--operations", nargs="+", choices=OPERATIONS, default=OPERATIONS)
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES, help="bytes on each rank")
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--busy", action="store_true", help="run beside a busy process")
    options = parser.parse_args(argv)

    with _busy_process() if options.busy else nullcontext():
        rows = _measure(options)
    beside = ", beside a busy process" if options.busy else ""
    print(f"float32, {options.ranks} ranks on {len(os.sched_getaffinity(0))} cores{beside}")
    _print_table(rows)
    return rows


def _measure(options: argparse.Namespace) -> list[dict]:
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    mpiexec = shutil.which("mpiexec", path=search)
    if mpiexec is None:
        raise SystemExit("mpiexec is missing. Install the peers: pip install -e '.[bench]'")
    with tempfile.TemporaryDirectory() as folder:
        plan = json.dumps({**vars(options), "folder": folder})
        launch = [mpiexec, "-launcher", "fork", "-iface", "lo", "-n", str(options.ranks)]
        worker = [sys.executable, str(Path(__file__).with_name("collectives_rank.py")), plan]
        if reason := loopback.why_unavailable():  # mpiexec listens on every interface
            raise SystemExit(f"cannot make a network namespace for MPICH: {reason}")
        settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        subprocess.run(loopback.confined(launch + worker), env=os.environ | settings, check=True)
        return json.loads(Path(folder, "rows.json").read_text())


@contextmanager
def _busy_process():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def _print_table(rows: list[dict]) -> None:
    heads = [f"{side} µs" for side in SIDES] + [f"{ours}/{peer}" for ours, peer in RATIOS]
    print(f"{'':24}" + "".join(f"{head:>11}" for head in heads))
    for row in rows:
        times = "".join(f"{row[side] * 1e6:11,.1f}" for side in SIDES)
        ratios = "".join(f"{row[ours] / row[peer]:11.2f}" for ours, peer in RATIOS)
        print(f"{row['operation']:15}{_size(row['bytes']):>9}{times}{ratios}")


def _size(nbytes: int) -> str:
    for unit, shift in (("MiB", 20), ("KiB", 10)):
        if nbytes >> shift:
            return f"{nbytes / (1 << shift):g} {unit}"
    return f"{nbytes} B"


if __name__ == "__main__":
    main(sys.argv[1:])
