"""Time `DeviceCommunicator.allreduce` beside a plain copy to the host and back. It needs a GPU.

python -m benchmarks.device [--ranks N] [--sizes BYTES ...] [--trials N] [--chunk-bytes N]

The ranks are processes that share GPU 0. Both sides use the same host communicator, by turns.
"""

import argparse
import os
import subprocess
import sys
import time
from importlib import import_module
from importlib.util import find_spec

import numpy as np

import shoal
from benchmarks.support.figures import print_figure
from shoal.device import DeviceCommunicator


class Torch:
    """The GPU operations that the benchmark needs, in PyTorch."""

    module = "torch"

    def __init__(self, torch):
        self.wait = torch.cuda.synchronize
        self.full = lambda length, value: torch.full((length,), float(value), device="cuda")

    @staticmethod
    def plain(host, a):
        a.copy_(host.allreduce(a.cpu()))


class Cupy:
    """The GPU operations that the benchmark needs, in CuPy."""

    module = "cupy"

    def __init__(self, cupy):
        self.wait = cupy.cuda.runtime.deviceSynchronize
        self.full = lambda length, value: cupy.full(length, value, "float32")

    @staticmethod
    def plain(host, a):
        a.set(host.allreduce(a.get()))


def libraries():
    installed = [
        (kind, import_module(kind.module)) for kind in (Torch, Cupy) if find_spec(kind.module)
    ]
    return [kind(module) for kind, module in installed if module.cuda.is_available()]


def seconds(host, library, nbytes, allreduce):
    """Return the slowest rank's seconds for one allreduce, until the result is on the GPU."""
    a = library.full(nbytes // 4, host.rank + 1)
    library.wait()
    host.barrier()
    started = time.perf_counter()
    allreduce(a)
    library.wait()
    elapsed = time.perf_counter() - started
    if not (a == host.size * (host.size + 1) // 2).all():
        sys.exit("a sum is wrong")
    return float(host.allreduce(np.array(elapsed), "max"))


def measure(library, sizes, trials, chunk_bytes):
    host = shoal.world()
    world = DeviceCommunicator(0, host, **{"chunk_bytes": chunk_bytes} if chunk_bytes else {})
    sides = world.allreduce, lambda a: library.plain(host, a)
    for nbytes in sizes:
        runs = [[seconds(host, library, nbytes, side) for side in sides] for _ in range(trials + 1)]
        ours, plain = np.array(runs[1:]).T  # the first warms up
        if host.rank == 0:
            name = f"{library.module}, {nbytes} bytes"
            print_figure(f"{name}: ms", (ours * 1e3).tolist())
            print_figure(f"{name}: time / plain copy's", (ours / plain).tolist())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument(
        "--sizes", type=int, nargs="+", default=[4 << 10, 1 << 20, 1 << 24, 1 << 28]
    )
    parser.add_argument("--trials", type=int, default=9)
    parser.add_argument("--chunk-bytes", type=int)
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    usable = libraries()
    if not usable and options.as_rank:
        sys.exit("a rank finds no GPU")
    elif not usable:
        print("device: skipped, since neither PyTorch nor CuPy finds a GPU")
    elif options.as_rank:
        for library in usable:
            measure(library, options.sizes, options.trials, options.chunk_bytes)
    else:
        # A worker sees no GPU unless it asks, and `--gpus 1` would give each a different one.
        shared = f"CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES', '0')}"
        rank = ["env", shared, sys.executable, "-m", "benchmarks.device", "--as-rank"]
        rank += sys.argv[1:]
        run = [sys.executable, "-m", "shoal", "run", "-n", str(options.ranks), "--", *rank]
        sys.exit(subprocess.run(run).returncode)


if __name__ == "__main__":
    main()
