"""A loop that could make workers differ gets a message with the remedy, not a wrong result."""

import sys

import pytest
import torch
import torch.distributed as dist
from support.cli import shoal_run
from torch import nn

from shoal.errors import InvalidArgument
from shoal.torch import Run

BATCHES = [torch.ones(1, 2)] * 4


def train(body, make_state=lambda model, optimizer: {"model": model, "optimizer": optimizer}):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Run(state := make_state(model, optimizer), partitions=2) as run:
        for step in run.steps(BATCHES, steps=2):
            body(run=run, step=step, model=model, optimizer=optimizer, state=state)


def leaves_early(step, model, **_):
    model(next(iter(step))).backward()


def steps_inside(step, model, optimizer, **_):
    for x in step:
        model(x).backward()
        optimizer.step()


def steps_after(step, model, optimizer, **_):
    for x in step:
        model(x).backward()
    optimizer.step()


def trains_another(step, model, **_):
    head = nn.Sequential(nn.Linear(1, 1, bias=False))
    for x in step:
        head(model(x)).backward()


def clamps_inside(step, model, **_):
    for _ in step:
        model.bias.detach().clamp_(0, 1)


def schedules_inside(step, state, **_):
    for _ in step:
        state["scheduler"].step()


def with_scheduler(model, optimizer):
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.step()
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def trains_a_tensor(step, model, **_):
    temperature = torch.ones((), requires_grad=True)
    for x in step:
        (model(x) / temperature).backward()
    torch.optim.Adam([temperature]).step()


def replaces_and_breaks():
    with Run(state := {"best": [0]}) as run:
        for _ in run.steps(BATCHES):
            state["best"] = [1]
            break


def returns_from_inside():
    with Run({}) as run:
        for step in run.steps(BATCHES):
            for _ in step:
                return


def uses_ddp(is_listed):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapper = nn.parallel.DistributedDataParallel(nn.Linear(2, 1))
        with Run({"model": wrapper if is_listed else wrapper.module}) as run:
            next(run.steps(BATCHES))
    finally:
        dist.destroy_process_group()


REFUSALS = {
    "inner loop of step 0 was left before its end.*break out of the outer": lambda: train(
        leaves_early
    ),
    "left before its end": returns_from_inside,
    r"stepped inside the inner loop.*optimizer.step\(\) after it": lambda: train(steps_inside),
    "'0.weight' of a Sequential gets a gradient but is not in the state": lambda: train(
        trains_another
    ),
    "a SGD that the state does not list updates weight": lambda: train(
        steps_after, lambda model, _: {"model": model}
    ),
    "the inner loop changed bias in place": lambda: train(clamps_inside),
    r"changed state\['scheduler'\].*after the inner loop": lambda: train(
        schedules_inside, with_scheduler
    ),
    "a Adam that the state does not list updates a tensor": lambda: train(trains_a_tensor),
    "added or replaced inside the loop": replaces_and_breaks,
    "Nor can run.map": lambda: train(lambda run, step, **_: [run.map(len, BATCHES) for _ in step]),
    r"state\['best'\] was added or replaced": lambda: train(
        lambda state, **_: state.update(best=[])
    ),
    r"single numbers, but loss is torch.Size\(\[1, 2\]\)": lambda: train(
        lambda step, **_: [step.log(loss=x) for x in step]
    ),
    "Pass the model without DDP": lambda: uses_ddp(True),
    "wrapped in DistributedDataParallel": lambda: uses_ddp(False),
    "cannot be restored in place. Keep it in a dict": lambda: Run({"best": 0.5}),
    "must be a dict of all that the loop remembers": lambda: Run(nn.Linear(1, 1)),
    "is a TextIOWrapper, which shoal cannot": lambda: Run({"log": sys.__stderr__}),
    "inside a with block": lambda: Run({}).steps(BATCHES),
    "keep_checkpoints must be": lambda: Run({}, keep_checkpoints=0),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_misuse_is_refused(message):
    with pytest.raises(InvalidArgument, match=message):
        REFUSALS[message]()
    train(steps_after)  # nothing is left open


def test_a_scheduler_outside_the_state_is_named(capsys):
    def state(model, optimizer):
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
        return {"model": model, "optimizer": optimizer}

    train(steps_after, state)
    assert "has a learning rate scheduler that the state does not list" in capsys.readouterr().err


@pytest.mark.parametrize("is_listed", [False, True])
def test_a_generator_outside_the_state_is_named(capsys, is_listed):
    def state(model, optimizer):
        optimizer.noise = torch.Generator()
        return {"model": model, "optimizer": optimizer, "noise": [optimizer.noise] * is_listed}

    train(steps_after, state)
    assert ("a random generator of its own, noise" in capsys.readouterr().err) != is_listed


SCRIPT = """if True:
    import os, sys, time, torch, shoal.torch
    fault, worker = sys.argv[1], int(os.environ["SHOAL_WORKER"])
    model, best = torch.nn.Linear(2, 1), {"loss": 0.0}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    rows = torch.arange(16.0).reshape(8, 1, 2) / 16 + (worker if fault == "data" else 0)
    state = {"model": model, "optimizer": optimizer, "best": best}
    with shoal.torch.Run(state, partitions=2, checkpoint="saves", checkpoint_every=600) as run:
        for step in run.steps(list(rows), steps=12):
            for x in step:
                (loss := model(x).square().sum()).backward()
            optimizer.step()
            if fault == "local loss" or (fault == "last step" and step.number == 11):
                best["loss"] = loss.item()
            if fault == "break" and (worker, step.number) == (1, 6):
                break
        if fault == "between loops":
            best["loss"] = loss.item()
            list(run.steps(list(rows), steps=1))
"""


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("local loss", "workers 0 and 1 differ after 1 step, in state['best']['loss']"),
        ("last step", "differ after 12 steps, in state['best']['loss']"),
        ("data", "Every worker must have the same data set"),
        ("between loops", "differ between two loops, in state['best']['loss']"),
        ("break", "but worker 1 ended its loop after 7 steps"),
    ],
)
def test_workers_that_part_fail_the_job_and_save_nothing(tmp_path, fault, message):
    run = shoal_run("-n", "2:2", "--", sys.executable, "-c", SCRIPT, fault, cwd=tmp_path)
    assert run.code != 0
    assert message in run.stderr
    saved = list(tmp_path.glob("saves/*.safetensors"))
    assert len(saved) == (fault == "between loops")  # the first loop's result
