"""One worker of the training step benchmark. Steps are timed between optimizer steps' ends."""

import json
import os
import resource
import sys
from collections import defaultdict
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from time import perf_counter

import torch
import torch.distributed as dist
from torch import nn

import shoal.torch

WIDTH, LAYERS = 1024, 10
WARM_UP = 3  # DDP rebuilds its buckets in the second step

plan = json.loads(sys.argv[1])
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


class Network(nn.Module):
    """A stack of residual linear layers, with 10.5 million parameters."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).tanh()
        return x


def loss(model, x, step):
    return model(x).square().mean()


def with_train(model, optimizer, batches, steps):
    shoal.torch.train(
        model, optimizer, partitions=len(batches), steps=steps, load=batches.__getitem__, loss=loss
    )


def with_ddp(group, model, optimizer, batches, steps):
    ddp = nn.parallel.DistributedDataParallel(
        model, process_group=group, gradient_as_bucket_view=True
    )
    mine = batches[rank::size]
    for step in range(steps):
        optimizer.zero_grad()  # to None, which is quicker here than zeroing the buckets
        for x in mine:
            with nullcontext() if x is mine[-1] else ddp.no_sync():
                (loss(ddp, x, step) / len(mine)).backward()
        optimizer.step()


def peak_kib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def take_turn(side, group, partitions):
    """Train once with `side`, and return the steps' seconds, peak KiB and the final loss."""
    torch.manual_seed(0)
    model, rows = Network(), torch.randn(plan["batch"], WIDTH)
    # The quickest optimizer, so that what differs between the sides weighs the most.
    optimizer, ends = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), []
    optimizer.register_step_post_hook(lambda *_: ends.append((perf_counter(), peak_kib())))
    work = model, optimizer, rows.chunk(partitions), WARM_UP + plan["steps"]
    with_train(*work) if side == "train" else with_ddp(group, *work)
    seconds = [b[0] - a[0] for a, b in pairwise(ends[WARM_UP - 1 :])]
    with torch.no_grad():
        return seconds, ends[-1][1], loss(model, rows, 0).item()


def main():
    torch.set_num_threads(1)
    backends = [side for side in plan["sides"] if side != "train"]
    if backends:
        dist.init_process_group(backends[-1])
    groups = {backend: dist.new_group(backend=backend) for backend in backends[:-1]}
    seconds, losses = defaultdict(list), []
    for partitions in plan["partitions"]:
        for _ in range(plan["turns"]):
            for side in plan["sides"]:
                times, peak, final = take_turn(side, groups.get(side), partitions)
                seconds[f"{side} {partitions}"].append(times)
                losses.append(final)
    if not max(losses) < 1.001 * min(losses):
        raise RuntimeError(f"the sides did not train to the same loss: {losses}")
    figures = {"seconds": seconds, "steps": peak, "all": peak_kib()}
    Path(plan["directory"], f"rank-{rank}.json").write_text(json.dumps(figures))
    if backends:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
