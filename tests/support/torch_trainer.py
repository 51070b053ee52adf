"""A `shoal.torch.train` script for fault injection: `python torch_trainer.py SETTINGS_JSON`.

It uses the faults and the journal of `trainer.py`. Only the first attempt of slot 0 seeds its
model, so the workers start with different weights.
"""

import hashlib
import json
import random
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

import shoal.torch

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from support import trainer

PARTITIONS = 7
PIECES = {(8, 3), (9, 1), (9, 6)}  # (step, partition) where the tied weight's gradient is split


class Network(nn.Module):
    """A model with every feature that could make workers differ, such as buffers and dropout."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 4, 3, bias=False).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm2d(4)
        self.frozen = nn.Linear(16, 16).requires_grad_(False)
        self.first, self.tied = nn.Linear(16, 16), nn.Linear(16, 16)
        self.tied.weight = self.first.weight
        self.unused, self.seldom = nn.Linear(16, 16), nn.Linear(16, 16)
        self.narrow = nn.Linear(16, 16, dtype=torch.bfloat16)
        self.head = nn.Linear(16, 3, dtype=torch.float64)
        self.register_buffer("level", torch.rand(()))
        self.register_buffer("history", torch.zeros(0))
        self.calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]

    def forward(self, x, is_odd=False, is_recomputed=False):
        x = self.frozen(self.norm(self.conv(x)).flatten(1))
        x = nn.functional.dropout(x, 0.2, self.training)
        for layer in (self.first, self.tied):
            x = checkpoint(layer, x, use_reentrant=True) if is_recomputed else layer(x)
            x = x.tanh()
        if is_odd:
            x = x + self.seldom(x)
        self.calls += 1
        self.level = 0.9 * self.level + 0.1 * x.detach().mean()
        self.history = torch.cat([self.history[-3:], self.level[None]])
        x = x + self.level + 0.01 * (self.calls % 3) + 0.01 * self.narrow(x.bfloat16()).float()
        return self.head(x.double())


def build(device="cpu"):
    model = Network().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=0.01)
    stages = [
        lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 3),
        lr_scheduler.MultiStepLR(optimizer, [2, 5, 5], 0.7),
    ]
    return model, optimizer, lr_scheduler.SequentialLR(optimizer, stages, [3])


def load(partition, device="cpu"):
    x = torch.randn(6, 2, 4, 4, device=device)
    return partition, x, (x.flatten(1)[:, :3]).argmax(1)


def loss(model, data, step):
    partition, x, y = data
    x = x + 0.1 * (random.random() + np.random.rand())
    scores = model(x, is_odd=partition == 5 and step % 2, is_recomputed=(step, partition) in PIECES)
    return nn.functional.cross_entropy(scores, y)


def digest(*holders):
    """Return a hash of the objects' `state_dict`s, including dtypes and shapes."""

    def exact(value):
        if isinstance(value, torch.Tensor):
            flat = value.detach().cpu().to_dense().flatten().clone()
            return value.dtype, value.shape, value.layout, flat.view(torch.uint8).tolist()
        if isinstance(value, dict):
            return sorted((repr(key), exact(item)) for key, item in value.items())
        if isinstance(value, list | tuple):
            return type(value)(map(exact, value))
        return "a function" if callable(value) else value

    states = [exact(holder.state_dict()) for holder in holders if holder is not None]
    return hashlib.sha256(repr(states).encode()).hexdigest()


def run(settings, *, is_watched=False):
    """Train. Return the outcome, which must be equal in all workers, and whether this one leads."""
    record, fault_point = (
        (trainer.record, trainer.fault_point) if is_watched else [lambda *_, **__: None] * 2
    )
    position, device = {}, settings.get("device", "cpu")
    if any(fault["at"] in ("reduce", "broadcast") for fault in settings.get("faults", [])):
        trainer.watch_transfers(position)
    if (trainer.WORKER, trainer.ATTEMPT) == (0, 0):
        torch.manual_seed(0)
    model, optimizer, scheduler = build(device)
    optimizer.register_step_post_hook(lambda *_: fault_point("optimizer", **position))

    def watched_loss(model, data, step):
        position["iteration"] = step
        record("loss", partition=data[0], **position)
        value = loss(model, data, step)
        fault_point("loss", partition=data[0], **position)
        return value

    def on_step(report):
        record("step", step=report.step, loss=report.loss, norm=report.grad_norm)
        report.memory["sum"] = report.memory.get("sum", 0) + report.loss
        record("memory", step=report.step, sum=report.memory["sum"])
        with torch.no_grad():
            model.eval()(torch.randn(2, 2, 4, 4, device=device))
        fault_point("on_step", iteration=report.step)
        if is_watched and settings.get("steps", 0) is None:
            time.sleep(0.05)
            return Path("enough").exists()
        return report.step == settings.get("stop_at")

    result = shoal.torch.train(
        model,
        optimizer,
        scheduler=scheduler,
        partitions=PARTITIONS,
        steps=settings.get("steps", 12),
        load=lambda partition: load(partition, device),
        loss=watched_loss,
        on_step=on_step,
        clip_norm=0.2,
        **settings.get("options", {}),
    )
    facts = {"steps": result.steps, "loss": result.loss, "stopped": result.stopped}
    return facts | {"digest": digest(model, optimizer, scheduler)}, result.is_leader


if __name__ == "__main__":
    trainer.SETTINGS.update(json.loads(sys.argv[1]))
    if "device" in trainer.SETTINGS:
        torch.use_deterministic_algorithms(True)
    outcome, is_leader = run(trainer.SETTINGS, is_watched=True)
    trainer.record("result", outcome=outcome, leader=is_leader)
