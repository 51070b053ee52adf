"""One worker of the benchmark of training between hosts. Steps end with the optimizer's."""

import hashlib
import json
import os
import sys
import time
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch import nn

import shoal.torch

# DDP rebuilds its buckets in the second step, and shoal compares states up to the fourth.
WARM_UP = 5
LAYERS, WIDTH, ROWS = 8, 512, 8


class Mlp(nn.Module):
    """A stack of residual linear layers, whose backward pass sleeps for `slowness` seconds."""

    def __init__(self, slowness):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
        self.pause = slowness / LAYERS

    def forward(self, x):
        for layer in self.layers:
            y = layer(x)
            if self.pause:
                y.register_hook(lambda _: time.sleep(self.pause))
            x = x + y.tanh()
        return x.square().mean()


def with_train(model, optimizer, batches, steps, _):
    work = {"load": batches.__getitem__, "loss": lambda model, x, step: model(x)}
    shoal.torch.train(model, optimizer, partitions=len(batches), steps=steps, **work)


def with_run(model, optimizer, batches, steps, _):
    with shoal.torch.Run({"model": model, "optimizer": optimizer}, partitions=len(batches)) as run:
        for step in run.steps(batches, steps=steps):
            for x in step:
                model(x).backward()
            optimizer.step()
            optimizer.zero_grad()


def with_ddp(model, optimizer, batches, steps, plan):
    ddp = nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, bucket_cap_mb=plan["bucket_mb"]
    )
    mine = batches[dist.get_rank() :: dist.get_world_size()]
    for _ in range(steps):
        for x in mine:
            with nullcontext() if x is mine[-1] else ddp.no_sync():
                (ddp(x) * dist.get_world_size() / len(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()


TRAINERS = {"run": with_run, "train": with_train, "gloo": with_ddp}


def take_turn(side, partitions, slowness, steps, plan=None):
    """Train once. Return the steps' seconds, the link's traffic and the change of the weights."""

    def weights():
        return nn.utils.parameters_to_vector(model.parameters()).detach()

    def note_end(*_):
        link = psutil.net_io_counters(pernic=True)[plan["device"] if plan else "lo"]
        ends.append((time.perf_counter(), link.bytes_sent, link.bytes_recv))

    torch.manual_seed(0)
    model, batches = Mlp(slowness), [torch.randn(ROWS, WIDTH) for _ in range(partitions)]
    optimizer, before, ends = torch.optim.SGD(model.parameters(), 0.1), weights(), []
    optimizer.register_step_post_hook(note_end)
    TRAINERS[side](model, optimizer, batches, WARM_UP + steps, plan)
    after, ends = weights(), ends[WARM_UP - 1 :]
    return {
        "seconds": [b[0] - a[0] for a, b in pairwise(ends)],
        "gradients": max(ends[-1][way] - ends[0][way] for way in (1, 2)) / steps / after.nbytes,
        "digest": hashlib.sha256(after.numpy()).hexdigest(),
        "change": (after - before)[::101].clone(),
    }


def main(plan):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = plan["device"]
    dist.init_process_group("gloo")
    found = [{side: [] for side in TRAINERS} for _ in plan["cases"]]
    for case, sides in zip(plan["cases"], found, strict=True):
        for _ in range(plan["turns"]):
            for side, turns in sides.items():
                turns.append(take_turn(side, *case, plan["steps"], plan))
    torch.save(found, Path(plan["directory"], f"{dist.get_rank()}.pt"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
