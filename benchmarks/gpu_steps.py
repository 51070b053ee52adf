"""Time a step of `Run` on a GPU beside plain torch, and beside DDP on two workers.

python -m benchmarks.gpu_steps [--width N] [--layers N] [--steps N] [--trials N] [--device cpu]

With two GPUs each worker has one, and DDP uses NCCL. With one they share it, and DDP uses Gloo.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from contextlib import nullcontext
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import nn

import shoal.torch
from benchmarks.support.figures import print_figure, print_ratio

PARTITIONS, WARM_UP = 4, 6  # the workers compare their states after each of the first steps
RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def build(options):
    torch.manual_seed(0)
    layers = [nn.Linear(options.width, options.width) for _ in range(options.layers)]
    model = nn.Sequential(*layers).to(options.device)
    batches = list(torch.randn(PARTITIONS, options.width // 4, options.width).to(options.device))
    return model, torch.optim.SGD(model.parameters(), lr=0.5), batches


def loss_of(model, x):
    return (model(x) - 1).square().mean()


def with_shoal(model, optimizer, batches, steps):
    state = {"model": model, "optimizer": optimizer}
    with shoal.torch.Run(state, partitions=PARTITIONS, rebalance=False) as run:
        for step in run.steps(batches, epochs=steps):
            for x in step:
                loss_of(model, x).backward()
            optimizer.step()


def with_torch(model, optimizer, batches, steps):
    model = nn.parallel.DistributedDataParallel(model) if SIZE > 1 else model
    share = batches[RANK::SIZE]
    for _ in range(steps):
        optimizer.zero_grad()
        for x in share:
            with model.no_sync() if SIZE > 1 and x is not share[-1] else nullcontext():
                (loss_of(model, x) / len(share)).backward()
        optimizer.step()


def timed(side, options):
    """Return a side's median seconds for a step, and how far it moved the first bias."""

    def note_end(*_):
        if options.device == "cuda":
            torch.cuda.synchronize()
        ends.append(time.perf_counter())

    model, optimizer, batches = build(options)
    ends, before = [], model[0].bias.detach().clone()
    optimizer.register_step_post_hook(note_end)
    side(model, optimizer, batches, WARM_UP + options.steps)
    seconds = statistics.median(b - a for a, b in pairwise(ends[WARM_UP - 1 :]))
    return seconds, model[0].bias.detach() - before


def measure(options):
    own = os.environ.get("SHOAL_GPUS")
    if own:
        torch.cuda.set_device(int(own))
    torch.set_num_threads(1)
    peer = "plain torch"
    if SIZE > 1:
        dist.init_process_group("nccl" if own else "gloo")
        peer = f"DDP on {dist.get_backend()}"
    ours, theirs = [], []
    for _ in range(options.trials):
        (a, moved), (b, expected) = timed(with_shoal, options), timed(with_torch, options)
        if not (moved - expected).norm() < 0.01 * expected.norm():
            sys.exit("the two sides trained differently")
        ours.append(a)
        theirs.append(b)
    if RANK == 0:
        print_figure(f"Run on {options.device}, {SIZE} at work: ms a step", [1e3 * x for x in ours])
        print_ratio(f"  over {peer}", ours, theirs)
    if SIZE > 1:
        dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        if options.as_rank:
            sys.exit("a rank finds no GPU")
        print("gpu_steps: skipped, since PyTorch finds no GPU")
        return
    measure(options)
    if not options.as_rank:
        rank = [sys.executable, "-m", "benchmarks.gpu_steps", "--as-rank", *sys.argv[1:]]
        shared = f"CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES', '0')}"
        has_two = options.device == "cuda" and torch.cuda.device_count() > 1
        placed = ["--gpus", "1", "--"] if has_two else ["--", "env", shared]
        run = [sys.executable, "-m", "shoal", "run", "-n", "2", "--max-restarts", "0"]
        sys.exit(subprocess.run([*run, *placed, *rank]).returncode)


if __name__ == "__main__":
    main()
