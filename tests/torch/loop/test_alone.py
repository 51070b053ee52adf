"""`Run` under plain `python`: what a step computes, what is restored, and how a run resumes."""

import copy
import math
import signal

import pytest
import torch
from support import run_loop
from support.torch_trainer import digest
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from shoal.errors import CheckpointError
from shoal.torch import Run

ROWS = torch.randn(22, 4, generator=torch.Generator().manual_seed(0))
BATCHES = list(ROWS.split(2))


def build(make_optimizer=lambda parameters: torch.optim.Adam(parameters, 0.05)):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))
    return model, make_optimizer(model.parameters())


def fit(before=None, inside=None, after=None, *, steps=6, state=None, **options):
    """Train with callbacks at three places of a step. Return the digest and the steps taken."""
    model, optimizer = build()
    taken = []
    with Run({"model": model, "optimizer": optimizer, **(state or {})}, **options) as run:
        for step in run.steps(BATCHES, steps=steps):
            if before:
                before(step, model, optimizer)
            for x in step:
                model(x).square().mean().backward()
                if inside:
                    inside(step, model, optimizer)
            optimizer.step()
            taken.append(step.number)
            if after and after(step, model, optimizer):
                break
    return digest(model, optimizer), taken


def test_it_matches_the_stock_loop_with_accumulation_and_a_short_last_step():
    loader = DataLoader(TensorDataset(ROWS, ROWS.sum(1, keepdim=True)), batch_size=2)
    stock, optimizer = build()
    means = []
    for _ in range(2):
        for start in range(0, 11, 4):
            batches = list(loader)[start : start + 4]
            losses = [nn.functional.mse_loss(stock(x), y) for x, y in batches]
            optimizer.zero_grad()
            (mean := sum(losses) / len(losses)).backward()
            nn.utils.clip_grad_norm_(stock.parameters(), 0.5)
            optimizer.step()
            means.append(mean.item())

    model, optimizer = build()
    seen = []
    with Run({"model": model, "optimizer": optimizer}, partitions=4) as run:
        for step in run.steps(loader, epochs=2):
            for x, y in step:
                optimizer.zero_grad()
                (loss := nn.functional.mse_loss(model(x), y)).backward()
                step.log(loss=loss)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            seen.append((step.number, step.epoch, step.ends_epoch, step.metrics["loss"]))
    assert run.is_leader
    assert seen == [(n, n // 3, n % 3 == 2, pytest.approx(means[n])) for n in range(6)]
    torch.testing.assert_close(model.state_dict(), stock.state_dict())


def test_a_batch_may_do_anything_to_its_own_gradient():
    weight, twin = nn.Parameter(torch.zeros(2, 2)), nn.Parameter(torch.zeros(2, 2))
    reused, unused = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(1))
    buffer = torch.zeros(2)
    with Run({"all": [weight, twin, reused, unused]}, partitions=4) as run:
        for step in run.steps([1.0, 2.0, 3.0, 6.0], steps=1):
            for x in step:
                (weight.sum() * 100).backward()
                weight.grad = None
                for _ in range(1 if x == 1 else 2):
                    # Both gradients are then views of one tensor.
                    ((weight.view(-1) + twin.view(-1)) * torch.full((4,), x)).sum().backward()
                    if x != 1:
                        weight.grad, twin.grad = weight.grad.clone(), twin.grad.clone()
                reused.grad = buffer.fill_(x)
            assert weight.grad.tolist() == twin.grad.tolist() == [[23 / 4] * 2] * 2
            assert reused.grad.tolist() == [3.0, 3.0]
            assert unused.grad is None


def test_each_pass_sets_the_gradients_that_it_made_and_has_its_own_randomness():
    first, second = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
    noise, draws = torch.Generator(), []
    with Run({"first": first, "second": second, "noise": noise}, partitions=2) as run:
        for step in run.steps([1.0, 3.0], steps=2):
            assert first.grad is second.grad is None
            for x in step:
                ((first + second) * x).backward()
                draws += [torch.rand(()).item(), torch.rand((), generator=noise).item()]
            for x in step:
                (second * x * 10).backward()
                draws += [torch.rand(()).item(), torch.rand((), generator=noise).item()]
            assert (first.grad.item(), second.grad.item()) == (2, 20)
    assert len(set(draws)) == 16


def test_map_evaluates_without_gradients_and_changes_nothing():
    model = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2), nn.Dropout())
    model[2].eval()

    def evaluate(x):
        assert not model[1].training
        return {"output": model(x), "rows": len(x)}

    with Run({"model": model}) as run:
        outside = run.map(evaluate, BATCHES)
        for _ in run.steps(BATCHES, steps=1):
            inside = run.map(evaluate, DataLoader(ROWS, 2))
            assert run.map(evaluate, []) == []
        assert [module.training for module in model] == [True, True, False]
    with torch.no_grad():
        expected = [{"output": model.eval()(x), "rows": 2} for x in BATCHES]
    torch.testing.assert_close([outside, inside], [expected] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("first", [1, 2])
def test_a_resumed_run_has_the_bits_and_history_of_an_unbroken_one(tmp_path, restart, first):
    for epochs in (first, 3):
        restart()
        resumed = run_loop.run({"epochs": epochs, "options": {"checkpoint": tmp_path}})
    assert resumed == run_loop.run({"epochs": 3})
    assert resumed != run_loop.run({"epochs": 3, "options": {"seed": 1}})


def test_values_and_modes_are_restored_in_place(tmp_path, restart):
    class Counting(nn.Module):
        count = 0

        def state_dict(self, **_):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    def run_until(steps):
        restart()
        model, counting, total = build()[0], Counting(), torch.zeros(2000)
        averages = {"bias": (average := torch.zeros(5))}
        best = {"weights": model.state_dict()}  # at first, views of the parameters
        state = {"model": model, "counting": counting, "total": total, "best": best}
        with Run(state | {"settings": averages}, checkpoint=tmp_path) as run:
            for step in run.steps(BATCHES, steps=steps):
                counting.count += 1
                total += 1
                average += 1
                model[2].eval().requires_grad_(False)
                if not step.number:
                    best["weights"] = copy.deepcopy(model.state_dict())
                model[0].bias.data += 1
        lead = model[0].bias - best["weights"]["0.bias"]
        flags = model[2].training, model[2].bias.requires_grad
        return counting.count, total[0], average[0], round(lead[0].item()), flags

    assert run_until(2) == run_until(2) == (2, 2, 2, 2, (False, False))


def raise_at(number, error=ZeroDivisionError):
    def fail(step, *_):
        if step.number == number:
            raise error

    return fail


def set_rate(step, model, optimizer):
    optimizer.param_groups[0]["lr"] *= 0.9


def clamp(step, model, optimizer):
    model[0].weight.detach().mul_(0.9)


def test_an_exception_before_the_inner_loop_saves_the_step_before(tmp_path, restart):
    restart()
    with pytest.raises(ZeroDivisionError):
        fit(raise_at(3), checkpoint=tmp_path)
    restart()
    assert fit(checkpoint=tmp_path) == (fit()[0], [3, 4, 5])


@pytest.mark.parametrize(
    ("before", "place", "resumes_at"),
    [
        pytest.param(None, "inside", 3, id="in the inner loop"),
        pytest.param(set_rate, "inside", 3, id="after the step has set its rate"),
        pytest.param(clamp, "inside", 0, id="after the step has changed a parameter"),
        pytest.param(None, "after", 0, id="after the optimizer"),
    ],
)
def test_an_exception_saves_a_whole_step_or_nothing(tmp_path, restart, before, place, resumes_at):
    restart()
    with pytest.raises(ZeroDivisionError):
        fit(before, checkpoint=tmp_path, **{place: raise_at(3)})
    restart()
    assert fit(before, checkpoint=tmp_path) == (fit(before)[0], list(range(resumes_at, 6)))


def test_ctrl_c_waits_for_the_end_of_the_step_and_is_not_taken_for_a_break(tmp_path, restart):
    model, optimizer = build()
    restart()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with Run({"model": model, "optimizer": optimizer}, checkpoint=tmp_path) as run:
            with pytest.raises(KeyboardInterrupt):  # noqa: PT012
                for step in run.steps(BATCHES):
                    for x in step:
                        model(x).square().mean().backward()
                    if step.number == 2:
                        signal.raise_signal(signal.SIGINT)
                    optimizer.step()
            assert len(run.map(model, BATCHES)) == 11
            model[0].weight.data.zero_()  # as an EMA copies its weights in, which is not saved
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    restart()
    assert fit(checkpoint=tmp_path) == (fit()[0], [3, 4, 5])


def test_a_loop_that_broke_is_not_run_again(tmp_path, restart, capsys):
    for taken in ([0, 1, 2], []):
        restart()
        outcome = fit(after=lambda step, *_: step.number == 2, steps=None, checkpoint=tmp_path)
        assert outcome == (fit(steps=3)[0], taken)
    assert "ended by break, after 3 steps" in capsys.readouterr().err


def test_two_loops_count_on_and_resume_with_the_code_between_them_run_once(tmp_path, restart):
    def stages(fails_at, **options):
        restart()
        (model, optimizer), seen = build(), []
        with Run({"model": model, "optimizer": optimizer}, **options) as run:
            for stage in range(2):
                for step in run.steps(BATCHES, epochs=2):
                    for x in step:
                        raise_at(fails_at)(step)
                        model(x).sum().backward()
                    optimizer.step()
                    seen.append((step.number, step.epoch))
                    if (stage, step.number) == (0, 2):
                        break
                model[0].weight.data.add_(torch.randn(5, 4))
        return digest(model, optimizer), seen

    with pytest.raises(ZeroDivisionError):
        stages(5, checkpoint=tmp_path)
    unbroken, seen = stages(None)
    assert seen == [(0, 0), (1, 0), (2, 1), (3, 2), (4, 2), (5, 3), (6, 3)]
    assert stages(None, checkpoint=tmp_path) == (unbroken, seen[5:])


@pytest.mark.parametrize("part", ["model", "optimizer"])
def test_a_state_that_is_not_finite_leaves_the_last_checkpoint(tmp_path, restart, capsys, part):
    def spoil(step, model, optimizer):
        moments = optimizer.state[model[2].bias]
        (model[2].bias.data if part == "model" else moments["exp_avg_sq"]).fill_(math.inf)
        return True

    def state():
        mask = nn.Module()
        mask.register_buffer("causal", torch.full((2,), -math.inf))
        mask.learned = nn.Parameter(torch.full((2,), -math.inf))
        return {"mask": mask, "best": {"loss": math.inf}}

    for options in ({"steps": 3}, {"after": spoil}):
        restart()
        fit(checkpoint=tmp_path, state=state(), **options)
    assert f"state[{part!r}]" in capsys.readouterr().err
    restart()
    assert fit(checkpoint=tmp_path, state=state()) == (fit()[0], [3, 4, 5])


def test_a_checkpoint_of_other_entries_or_data_is_refused(tmp_path, restart):
    restart()
    fit(checkpoint=tmp_path, state={"best": {}})
    restart()
    with pytest.raises(CheckpointError, match="has the entry 'best', which the script does not"):
        fit(checkpoint=tmp_path)
    restart()
    model, optimizer = build()
    run = Run({"model": model, "optimizer": optimizer, "best": {}}, checkpoint=tmp_path)
    with pytest.raises(CheckpointError, match=r"11 batches an epoch.*4 batches"), run:
        next(run.steps(BATCHES[:4]))
