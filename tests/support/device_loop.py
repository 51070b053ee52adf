"""A `Run` script for any device: `python device_loop.py SETTINGS_JSON`.

It uses the faults and the journal of `trainer.py`. On the pretend device it also records the
largest copy to the host in each step, apart from those of a comparison or a snapshot.
"""

import json
import os
import sys
from functools import wraps
from pathlib import Path

import torch
from torch import nn

import shoal.torch
from shoal.torch.loop import reduction
from shoal.torch.loop.planes import process_group
from shoal.torch.state.run_state import Capture

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from support import trainer
from support.torch_trainer import digest

PARTITIONS, STEPS, WIDTH = 4, 8, 64
WEIGHT_BYTES = 4 * WIDTH * WIDTH


def build(device, dropout):
    torch.manual_seed(0)
    layers = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(dropout)
    model = nn.Sequential(*layers, nn.Linear(WIDTH, WIDTH)).to(device)
    model.register_buffer("table", torch.randn(WIDTH, WIDTH).to(device))
    batches = list(torch.randn(STEPS * PARTITIONS, 6, WIDTH))
    return model, torch.optim.AdamW(model.parameters(), lr=0.01), batches


def loss_of(model, x):
    return (model(x.to(model.table.device) @ model.table) - 1).square().mean()


def with_run(device, dropout, after_step=lambda step: None, **options):
    model, optimizer, batches = build(device, dropout)
    state = {"model": model, "optimizer": optimizer}
    with shoal.torch.Run(state, partitions=PARTITIONS, **options) as run:
        for step in run.steps(batches, epochs=1):
            for x in step:
                step.log(loss=(loss := loss_of(model, x)))
                loss.backward()
                trainer.fault_point("batch", step=step.number)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            after_step(step.number)
    return model, optimizer


def with_train(device, after_step):
    model, optimizer, batches = build(device, 0)
    optimizer.register_step_post_hook(lambda *_: after_step(shoal.current().iteration))
    options = {"partitions": PARTITIONS, "steps": 3, "clip_norm": 0.5}
    shoal.torch.train(
        model, optimizer, load=batches.__getitem__, loss=lambda m, x, _: loss_of(m, x), **options
    )
    return model, optimizer


def with_plain_torch(device):
    model, optimizer, batches = build(device, 0)
    parameters = list(model.parameters())
    for first in range(0, len(batches), PARTITIONS):
        losses = (loss_of(model, x) for x in batches[first : first + PARTITIONS])
        gradients = [torch.autograd.grad(loss, parameters) for loss in losses]
        for parameter, a, b, c, d in zip(parameters, *gradients, strict=True):
            parameter.grad = ((a + b) + (c + d)) / PARTITIONS
        nn.utils.clip_grad_norm_(parameters, 0.5)
        optimizer.step()
    return model


def count_copies():
    """Use the pretend device. Return a function that records a step's largest copy from it."""
    from support import pretend_device

    def uncounted(function):
        @wraps(function)
        def call(*arguments):
            before = len(pretend_device.downloads)
            try:
                return function(*arguments)
            finally:
                del pretend_device.downloads[before:]

        return call

    def after_step(step):
        trainer.record("copied", step=step, most=max(pretend_device.downloads, default=0))
        pretend_device.downloads.clear()

    gloo = process_group._gloo
    process_group._BACKENDS["gloo"] = lambda *x: pretend_device.DirectBackend(gloo(*x))
    Capture.export = uncounted(Capture.export)
    return after_step


def watch_planes():
    """Record each plane that is chosen, and add a fault point between its two transfers."""
    choose, gather = reduction.plane_for, process_group.ProcessGroup.all_gather

    def plane_for(*arguments):
        plane = choose(*arguments)
        trainer.record("plane", kind=type(plane).__name__)
        return plane

    def all_gather(*arguments):
        trainer.fault_point("transfer", **position)
        gather(*arguments)

    position = {}
    reduction.plane_for, process_group.ProcessGroup.all_gather = plane_for, all_gather
    return lambda step: position.update(step=step + 1)


def main(settings):
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    device, after_step = settings["device"], watch_planes()
    if device == "cuda":
        torch.use_deterministic_algorithms(True)
        torch.cuda.set_device(int(os.environ.get("SHOAL_GPUS", "").split(",")[0] or 0))
        torch.cuda.set_stream(torch.cuda.Stream())  # on which the sending thread does not start
    if device == "pretend":
        after_step = count_copies()
    trained = [with_run(device, settings["dropout"], after_step, **settings.get("options", {}))]
    if device == "pretend":
        trained.append(with_train(device, after_step))
    trainer.record("result", outcome=[digest(*each) for each in trained])


if __name__ == "__main__":
    trainer.SETTINGS.update(json.loads(sys.argv[1]))
    main(trainer.SETTINGS)
