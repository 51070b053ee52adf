"""One worker of the training step benchmark. Steps are timed between optimizer steps' ends."""

import json
import os
import resource
import sys
from collections import defaultdict
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from pathlib import Path
from time import perf_counter

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate

import shoal.torch

WARM_UP = 3  # DDP rebuilds its buckets in the second step
BACKENDS = "shoal", "gloo"

plan = json.loads(sys.argv[1])
rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Mlp(nn.Module):
    """A stack of residual linear layers, with 10.5 million parameters."""

    row, rate, step_factor = (1024,), 1e-4, 1
    tolerance = 0.001  # of the final loss, between the sides

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(1024, 1024) for _ in range(10))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).tanh()
        return x.square().mean()


class ConvNet(nn.Module):
    """A classifier of MNIST's size, with batch normalisation, dropout and 20,538 parameters."""

    row, rate, step_factor = (1, 28, 28), 2e-4, 5
    tolerance = 0.03  # each side has other dropout masks

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential()
        for inputs, outputs in (1, 16), (16, 32):
            self.layers.append(nn.Conv2d(inputs, outputs, 3, padding=1))
            self.layers.extend([nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)])
        self.layers.extend([nn.Flatten(), nn.Dropout(0.25), nn.Linear(32 * 7 * 7, 10)])

    def forward(self, x):
        return nn.functional.cross_entropy(self.layers(x), x[:, 0, 0, :10].argmax(1))


def loader_of(rows, partitions, steps, share=slice(None)):
    """Return a loader that gives a share of the rows' micro-batches once for each step."""
    mine = torch.arange(len(rows)).view(partitions, -1)[share].flatten().tolist()
    return DataLoader(ConcatDataset([Subset(rows, mine)] * steps), len(rows) // partitions)


def with_train(model, optimizer, rows, partitions, steps):
    def loss(model, part, step):
        return model(default_collate(list(part)))

    load = rows.chunk(partitions).__getitem__
    shoal.torch.train(model, optimizer, partitions=partitions, steps=steps, load=load, loss=loss)


def with_run(model, optimizer, rows, partitions, steps):
    with shoal.torch.Run({"model": model, "optimizer": optimizer}, partitions=partitions) as run:
        for step in run.steps(loader_of(rows, partitions, steps), epochs=1):
            for x in step:
                model(x).backward()
            optimizer.step()
            optimizer.zero_grad()


def with_plain_loop(model, optimizer, rows, partitions, steps, no_sync=nullcontext):
    count = partitions // size
    for index, x in enumerate(loader_of(rows, partitions, steps, slice(rank, None, size)), 1):
        with no_sync() if index % count else nullcontext():
            (model(x) / count).backward()
        if index % count == 0:
            optimizer.step()
            optimizer.zero_grad()  # to None, which is quicker here than zeroing DDP's buckets


def with_ddp(group, model, *work):
    ddp = nn.parallel.DistributedDataParallel(
        model, process_group=group, gradient_as_bucket_view=True
    )
    with_plain_loop(ddp, *work, no_sync=ddp.no_sync)


def peak_kib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def final_loss(model, rows):
    torch.manual_seed(0)
    with torch.no_grad():
        return model(rows).item()


def take_turn(train, kind, partitions):
    """Train once, and return the steps' seconds, peak KiB and the final loss."""
    torch.manual_seed(0)
    model, rows = kind(), torch.randn(plan["batch"], *kind.row)
    untrained = final_loss(model, rows)
    # The quickest optimizer, so that what differs between the sides weighs the most.
    optimizer, ends = torch.optim.AdamW(model.parameters(), kind.rate, fused=True), []
    optimizer.register_step_post_hook(lambda *_: ends.append((perf_counter(), peak_kib())))
    steps = WARM_UP + plan["steps"] * kind.step_factor
    train(model, optimizer, rows, partitions, steps)
    trained = final_loss(model, rows)
    if len(ends) != steps or not trained < (1 - 2 * kind.tolerance) * untrained:
        raise RuntimeError(f"{len(ends)} steps took the loss from {untrained} to {trained}")
    return [b[0] - a[0] for a, b in pairwise(ends[WARM_UP - 1 :])], ends[-1][1], trained


def main():
    torch.set_num_threads(1)
    trainers = {"train": with_train, "run": with_run, "plain": with_plain_loop}
    if backends := [side for side in plan["sides"] if side in BACKENDS]:
        dist.init_process_group(backends[-1])
        trainers[backends[-1]] = partial(with_ddp, None)
    trainers |= {name: partial(with_ddp, dist.new_group(backend=name)) for name in backends[:-1]}
    kind, seconds = {"mlp": Mlp, "conv": ConvNet}[plan["model"]], defaultdict(list)
    for partitions in plan["partitions"]:
        losses = []
        for _ in range(plan["turns"]):
            for side in plan["sides"]:
                times, peak, final = take_turn(trainers[side], kind, partitions)
                seconds[f"{side} {partitions}"].append(times)
                losses.append(final)
        if not max(losses) < (1 + kind.tolerance) * min(losses):
            raise RuntimeError(f"the sides did not train to the same loss: {losses}")
    figures = {"seconds": seconds, "steps": peak, "all": peak_kib()}
    Path(plan["directory"], f"rank-{rank}.json").write_text(json.dumps(figures))
    if backends:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
