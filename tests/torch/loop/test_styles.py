"""Loops in the usual styles match the stock ones, and resume with the same bits."""

import contextlib
import copy
import gc
import io

import pytest
import torch
from support.torch_trainer import digest
from torch import nn
from torch.optim import swa_utils
from tqdm import tqdm

from shoal.torch import Run

TOKENS = list(torch.randint(10, (12, 3), generator=torch.Generator().manual_seed(0)))
BATCHES = [torch.ones(1, 2)] * 6


class Tied(nn.Module):
    """A model with tied, sparse, frozen and unused parameters."""

    def __init__(self):
        super().__init__()
        self.table, self.sparse = nn.Embedding(10, 4), nn.Embedding(10, 4, sparse=True)
        self.frozen, self.unused = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4)
        self.head = nn.Linear(4, 10)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        logits = self.head(self.frozen(self.table(tokens) + self.sparse(tokens)))
        return nn.functional.cross_entropy(logits, tokens)


def tied_state(is_compiled):
    torch.manual_seed(0)
    model = Tied()
    dense = [p for p in model.parameters() if p is not model.sparse.weight]
    optimizers = torch.optim.AdamW(dense, 0.05), torch.optim.SparseAdam([model.sparse.weight], 0.05)
    return {
        "average": swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5)),
        "model": torch.compile(model, backend="eager") if is_compiled else model,
        "optimizers": optimizers,
        "cycle": torch.optim.lr_scheduler.OneCycleLR(optimizers[0], 0.1, total_steps=8),
        "scaler": torch.GradScaler("cpu", growth_interval=2),
    }


def update(state):
    for optimizer in state["optimizers"]:
        state["scaler"].step(optimizer)
        optimizer.zero_grad()
    state["scaler"].update()
    state["cycle"].step()
    state["average"].update_parameters(state["model"])


def train_tied(is_compiled, fails_at=None, **options):
    state = tied_state(is_compiled)
    with Run(state, partitions=4, **options) as run:
        for step in run.steps(TOKENS, epochs=2):
            if step.number == fails_at:
                raise ZeroDivisionError
            for _, tokens in enumerate(step):
                state["scaler"].scale(state["model"](tokens)).backward()
            update(state)
    return state, step.number


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.long)])
def test_tied_sparse_frozen_and_averaged_parameters(tmp_path, restart, is_compiled):
    stock = tied_state(is_compiled=False)
    for first in (0, 4, 8) * 2:
        for tokens in TOKENS[first : first + 4]:
            stock["scaler"].scale(stock["model"](tokens) / 4).backward()
        update(stock)
    unbroken, _ = train_tied(is_compiled)
    torch.testing.assert_close(unbroken["average"].state_dict(), stock["average"].state_dict())

    restart()
    with pytest.raises(ZeroDivisionError):
        train_tied(is_compiled, fails_at=4, checkpoint=tmp_path)
    restart()
    resumed, _ = train_tied(is_compiled, fails_at=3, checkpoint=tmp_path)
    for name in "model", "average", "cycle", "scaler":
        assert digest(resumed[name]) == digest(unbroken[name])


def bar(steps):
    return tqdm(steps, file=io.StringIO())


@pytest.mark.parametrize("wrap", [lambda steps: steps, bar], ids=["kept", "in a bar"])
def test_the_code_after_a_break_does_the_same_in_a_resumed_run(tmp_path, restart, wrap):
    def script():
        restart()
        model = nn.Linear(2, 1)
        nn.init.ones_(model.weight), nn.init.ones_(model.bias)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with Run({"model": model, "optimizer": optimizer}, checkpoint=tmp_path) as run:
            steps = wrap(run.steps(BATCHES, epochs=5))
            assert len(steps) == 5
            for step in steps:
                for x in step:
                    model(x).sum().backward()
                optimizer.step()
                if step.number == 1:
                    break
            model.weight.data.add_(torch.randn(1, 2))
            model(BATCHES[0]).sum().backward(inputs=[model.bias])
            model.bias.grad.fill_(1)
            torch.optim.SGD([model.bias], 0.1).step()
        return copy.deepcopy(model.state_dict())

    torch.testing.assert_close(script(), script(), rtol=0, atol=0)


def test_steps_begin_a_new_loop_each_time_and_an_abandoned_one_does_nothing():
    seen = []
    with Run({}, partitions=3) as run:
        abandoned = iter(run.steps(BATCHES))
        next(abandoned)
        epoch = run.steps(BATCHES, epochs=1)
        for _ in range(2):
            for step in epoch:
                abandoned = None
                gc.collect()
                seen.append((step.number, len(list(step))))
    assert seen == [(1, 3), (2, 3), (3, 3), (4, 3)]


def test_next_and_close_take_the_place_of_for_and_break():
    with Run({}, partitions=2) as run:
        with contextlib.closing(run.steps(BATCHES)) as steps:
            assert [next(steps).number for _ in range(2)] == [0, 1]
        assert [(step.number, step.epoch) for step in run.steps(BATCHES, steps=1)] == [(2, 1)]
