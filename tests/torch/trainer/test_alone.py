"""What `train` computes, saves and refuses, in one process."""

import collections
import copy
import math
import random
import signal
import subprocess
import sys
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from support.torch_trainer import Network, build, digest
from torch import nn, optim
from torch.optim import lr_scheduler as rates

import shoal
from shoal.errors import CheckpointError, InvalidArgument
from shoal.torch import train
from shoal.torch.state.state_dict import from_plain, pack, to_plain

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def mlp(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1)).to(
        dtype
    )


def squares(model, data, step):
    return (model(data.to(next(model.parameters()))) - 1).square().mean()


def fit(model, optimizer=None, **options):
    defaults = {"partitions": 3, "steps": 6, "load": lambda _: torch.randn(5, 4), "loss": squares}
    return train(model, optimizer or optim.SGD(model.parameters(), 0.1), **defaults | options)


def plain_loop(model, optimizer, scheduler, batches, loss, steps, clip=None):
    """Train with an ordinary torch loop, and yield each step's mean loss and gradient norm."""
    for step in range(steps):
        optimizer.zero_grad()
        total, twins = 0.0, [model, *(copy.deepcopy(model) for _ in batches[1:])]
        for twin, batch in zip(twins, batches, strict=True):
            value = loss(twin, batch, step) / len(batches)
            value.backward()
            total += value.item()
        for ours, *others in zip(*(twin.parameters() for twin in twins), strict=True):
            found = [p.grad for p in (ours, *others) if p.grad is not None]
            ours.grad = sum(found[1:], found[0]) if found else None
        norm = clip and nn.utils.clip_grad_norm_(model.parameters(), clip).item()
        optimizer.step()
        if scheduler:
            scheduler.step()
        yield total, norm


@pytest.mark.parametrize("device", DEVICES)
def test_train_agrees_with_a_plain_loop_over_the_same_batches(device):
    def loss(model, data, step):
        partition, x, y = data
        torch.manual_seed(100 * step + partition)
        scores = model(x, is_odd=partition == 3 and step % 2, is_recomputed=step == 5)
        return nn.functional.cross_entropy(scores, y)

    def fresh():
        torch.manual_seed(0)
        model, optimizer, scheduler = build()
        return model.to(device, torch.float32), optimizer, scheduler

    class Wide(nn.Identity):
        def forward(self, x):
            return x.float()

    torch.manual_seed(1)
    x, y = torch.randn(5, 6, 2, 4, 4).to(device), torch.randint(3, (5, 6)).to(device)
    batches = list(zip(range(5), x, y, strict=True))
    ours, theirs, start = fresh(), fresh(), fresh()[0]
    for model in (ours[0], theirs[0]):
        model.narrow = Wide()  # 16 bits would turn rounding into visible differences
        model.head.register_forward_pre_hook(lambda _, x: x[0].float())
    reports = []
    options = {"partitions": 5, "steps": 10, "load": batches.__getitem__, "loss": loss}
    result = train(*ours[:2], scheduler=ours[2], on_step=reports.append, clip_norm=0.2, **options)
    expected = list(plain_loop(*theirs, batches, loss, 10, clip=0.2))

    assert max(norm for _, norm in expected) > 0.2
    np.testing.assert_allclose([(r.loss, r.grad_norm) for r in reports], expected, rtol=1e-3)
    torch.testing.assert_close(ours[0].state_dict(), theirs[0].state_dict(), atol=1e-3, rtol=1e-3)
    assert (result.steps, result.loss, result.stopped) == (10, reports[-1].loss, False)
    assert ours[2].get_last_lr() == theirs[2].get_last_lr()
    model, state = ours[0], ours[1].state
    assert model.tied.weight is model.first.weight
    assert torch.equal(model.frozen.weight, start.frozen.weight)
    assert torch.equal(model.unused.weight, start.unused.weight)  # despite the weight decay
    assert (state[model.seldom.weight]["step"], model.norm.num_batches_tracked) == (5, 10)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("kind", [optim.SparseAdam, optim.Adagrad, optim.SGD])
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_gradients_touch_the_same_rows_as_in_a_plain_loop(kind, tmp_path, restart):
    def fresh():
        torch.manual_seed(0)
        model = nn.Embedding(12, 3, sparse=True, padding_idx=0)
        return model, kind(
            model.parameters(), 0.1, **{"momentum": 0.9} if kind is optim.SGD else {}
        )

    def loss(model, rows, step):
        return model((rows + step) % 11).sin().sum()

    batches = [torch.tensor([0, 1, 1]), torch.tensor([1, 4]), torch.tensor([0])]
    ours, theirs, resumed = fresh(), fresh(), fresh()
    options = {"load": batches.__getitem__, "loss": loss}
    fit(*ours, **options)
    list(plain_loop(*theirs, None, batches, loss, 6))
    torch.testing.assert_close(ours[0].weight, theirs[0].weight)
    for steps, pair in ((3, fresh()), (6, resumed)):
        restart()
        fit(*pair, **options, steps=steps, checkpoint=tmp_path)
    assert digest(*resumed) == digest(*ours)


class Homemade(rates.LRScheduler):
    """A user's scheduler whose state holds a function, another scheduler and a deque."""

    def __init__(self, optimizer):
        self.shape = lambda step: 1 / (1 + step)
        self.inner = rates.ExponentialLR(optimizer, 0.9)
        self.recent = collections.deque(maxlen=2)
        super().__init__(optimizer)

    def get_lr(self):
        self.inner.last_epoch += 2
        self.recent.append(self.shape(self.inner.last_epoch))
        return [0.01 * sum(self.recent)]


RECIPES = {
    "NAdam keeps float32 beside bfloat16": (torch.bfloat16, optim.NAdam, Homemade),
    "ASGD, float64": (torch.float64, optim.ASGD, lambda o: rates.CosineAnnealingLR(o, 5)),
    "plateau": (torch.float32, optim.RMSprop, lambda o: rates.ReduceLROnPlateau(o, patience=0)),
    "one cycle": (torch.float32, optim.AdamW, lambda o: rates.OneCycleLR(o, 0.1, total_steps=9)),
    "fused, with a tensor as its rate": (
        torch.float32,
        lambda parameters: optim.Adam(parameters, torch.tensor(0.01), fused=True),
        lambda o: rates.ChainedScheduler([rates.LinearLR(o), rates.StepLR(o, 2)]),
    ),
    "float16": (
        torch.float16,
        lambda parameters: optim.SGD(parameters, 0.01, momentum=0.9),
        lambda o: rates.CyclicLR(o, 0.01, 0.02, 3, scale_fn=lambda x: 1 / x),
    ),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_resumed_run_is_bitwise_identical_to_an_unbroken_one(recipe, device, tmp_path, restart):
    dtype, make_optimizer, make_scheduler = RECIPES[recipe]

    def run(steps, **options):
        restart()
        model = mlp(dtype).to(device)
        optimizer = make_optimizer(model.parameters())
        scheduler, rate = make_scheduler(optimizer), float(optimizer.param_groups[0]["lr"])
        result = fit(model, optimizer, scheduler=scheduler, steps=steps, **options)
        assert math.isfinite(result.loss)
        return digest(model, optimizer), result, rate != optimizer.param_groups[0]["lr"]

    run(3, checkpoint=tmp_path)
    assert run(8, checkpoint=tmp_path) == (unbroken := run(8))
    assert unbroken[2]


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("convert", ["script", "trace"])
def test_a_torchscript_model_trains_and_resumes_as_its_source_does(convert, tmp_path, restart):
    def converted():
        if convert == "script":
            return torch.jit.script(mlp())
        traced = torch.jit.trace(mlp(), torch.randn(5, 4), check_trace=False)
        traced.load_state_dict(mlp().state_dict())  # tracing has moved BatchNorm's statistics
        return traced

    fit(converted(), steps=3, checkpoint=tmp_path)
    restart()
    fit(resumed := converted(), checkpoint=tmp_path)
    fit(source := mlp())
    torch.testing.assert_close(dict(resumed.state_dict()), dict(source.state_dict()))


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_backward_pass_inside_loss_counts_for_nothing_once_it_is_zeroed(set_to_none):
    def adversarial(model, data, step, *, by_backward):
        value = squares(model, probe := data.clone().requires_grad_(), step)
        if by_backward:
            value.backward()
            model.zero_grad(set_to_none)
        else:
            value.backward(inputs=[probe])
        return squares(model, data + 0.1 * probe.grad.sign(), step)

    fit(first := mlp(), loss=lambda *a: adversarial(*a, by_backward=True))
    fit(second := mlp(), loss=lambda *a: adversarial(*a, by_backward=False))
    assert digest(first) == digest(second)


def test_plain_values_come_back_exactly():
    image = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    tensors = [
        image,
        image.bfloat16(),
        image[0, 0].to(torch.float8_e4m3fn),
        torch.tensor(1j).conj(),
    ]
    tensors += [torch.zeros(0, 3), torch.tensor(2.0).bfloat16(), torch.eye(3).to_sparse()]
    value = {0: (None, -math.inf, 2**70, "é"), (1, 2): collections.Counter([5, 5]), "set": {1}}
    value["dtype"] = torch.half
    copies, same = from_plain(pack(to_plain([tensors, value], ""), "").unpack(writable=True))
    assert repr(same) == repr(value)
    for ours, theirs in zip(copies, tensors, strict=True):
        assert (ours.dtype, ours.layout) == (theirs.dtype, theirs.layout)
        assert ours.to_dense().tolist() == theirs.to_dense().tolist()
    assert copies[0].stride() == copies[1].stride() == image.stride()


def test_small_terms_survive_a_sum_of_bfloat16_gradients():
    model = nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    nn.init.zeros_(model.weight)
    terms = [256.0, 1.0, -256.0, 1.0]
    options = {"load": terms.__getitem__, "loss": lambda model, x, _: model.weight.sum() * x}
    fit(model, optim.SGD(model.parameters(), 1), partitions=4, steps=1, **options)
    assert model.weight.item() == -0.5


def test_nothing_leaks_between_partitions_or_from_the_callback():
    seen = {}

    def loss(model, data, step):
        draws = torch.rand(()).item(), random.random(), np.random.rand()
        seen[step, shoal.current().partition] = model[1].running_mean.tolist(), draws
        assert model.training
        assert not model[2].training
        return squares(model, data, step)

    def meddle(report):
        model(torch.randn(9, 4)).sum().backward()
        model.eval()
        return 42  # as `file.write` would

    model, quiet = mlp(), mlp()
    model[2].eval()
    quiet[2].eval()
    generator = torch.get_rng_state()
    assert fit(model, loss=loss, on_step=meddle).steps == 6
    assert torch.equal(generator, torch.get_rng_state())
    assert model.training
    assert all(seen[step, 0][0] == seen[step, 2][0] != seen[step + 1, 0][0] for step in range(5))
    assert len({draw for _, draws in seen.values() for draw in draws}) == 6 * 3 * 3
    fit(quiet, loss=loss)
    assert digest(model) == digest(quiet)
    assert fit(mlp(), seed=1).loss != fit(mlp(), seed=0).loss


def test_a_stop_leaves_the_model_that_the_callback_saw_and_is_saved(tmp_path, restart):
    seen = []

    def on_step(report):
        seen.append(digest(model))
        report.memory["calls"] = report.memory.get("calls", 0) + 1
        return torch.tensor(report.memory["calls"]) == 4

    for _ in range(2):
        restart()
        model = mlp()
        result = fit(model, steps=None, on_step=on_step, checkpoint=tmp_path, checkpoint_every=0)
        assert (result.steps, result.stopped, len(seen)) == (4, True, 4)
        assert digest(model) == seen[-1]


@pytest.mark.parametrize("place", ["loss", "ctrl-c in the optimizer", "error in the optimizer"])
def test_an_interrupted_step_is_saved_whole_or_not_at_all(place, tmp_path, restart):
    def loss(model, data, step):
        value = squares(model, data, step)
        if place == "loss" and (step, shoal.current().partition) == (3, 0):
            raise KeyboardInterrupt
        return value

    def halfway(*_):
        if shoal.current().iteration == 2 and place == "error in the optimizer":
            raise KeyboardInterrupt
        if shoal.current().iteration == 2 and place == "ctrl-c in the optimizer":
            signal.raise_signal(signal.SIGINT)

    model, resumed, unbroken, steps = mlp(), mlp(), mlp(), []
    optimizer = optim.SGD(model.parameters(), 0.1)
    optimizer.register_step_post_hook(halfway)
    restart()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fit(model, optimizer, loss=loss, checkpoint=tmp_path)
    finally:
        signal.signal(signal.SIGINT, handler)
    restart()
    fit(resumed, checkpoint=tmp_path, loss=lambda *args: steps.append(args[2]) or squares(*args))
    fit(unbroken)
    assert digest(resumed) == digest(unbroken)
    assert steps[0] == (0 if place == "error in the optimizer" else 3)


def test_background_checkpoints_are_of_whole_steps(tmp_path, monkeypatch, restart):
    checkpoints, saved = {}, threading.Event()

    def write(_, snapshot):
        checkpoints[snapshot.version.rounds] = snapshot.state.unpack(writable=True)["model"]
        saved.set()

    def loss(model, data, step):
        value = squares(model, data, step)
        if step and not shoal.current().partition:
            while step not in checkpoints:
                assert saved.wait(60)
                saved.clear()
        return value

    def remember(report):
        states[report.step + 1] = copy.deepcopy(model.state_dict())

    monkeypatch.setattr("shoal.training.checkpoint.in_directory.DirectoryCheckpoints.write", write)
    model, states = mlp(), {}
    fit(model, loss=loss, on_step=remember, checkpoint=tmp_path, checkpoint_every=0)
    torch.testing.assert_close(from_plain(checkpoints), states, rtol=0, atol=0)


def test_memory_grows_with_the_logarithm_of_the_partitions():
    def copies_held(partitions):
        """Return the peak number of gradient copies alive, in torch and in NumPy buffers."""
        model, alive, peaks = nn.Linear(4, 100_000, bias=False), weakref.WeakSet(), []

        def count(weight):
            alive.add(weight.grad.untyped_storage())
            peaks.append(len(alive) + tracemalloc.get_traced_memory()[0] / weight.nbytes)

        model.weight.register_post_accumulate_grad_hook(count)
        tracemalloc.start()
        try:
            fit(model, partitions=partitions, steps=2, load=lambda _: torch.ones(1, 4))
        finally:
            tracemalloc.stop()
        return round(max(peaks)) - 1  # the one that has just been computed

    copies_held(1)  # for the imports
    assert [copies_held(partitions) for partitions in (2, 8, 64)] == [1, 3, 6]


def test_a_checkpoint_of_another_model_or_optimizer_is_refused(tmp_path, restart):
    restart()
    fit(mlp(), checkpoint=tmp_path)
    restart()
    with pytest.raises(CheckpointError, match=r"SGD for \[6\] parameters.*Adam"):
        fit(model := mlp(), optim.Adam(model.parameters()), checkpoint=tmp_path)
    restart()
    with pytest.raises(CheckpointError, match=r"float32.*'0.weight'.*float64"):
        fit(mlp(torch.float64), checkpoint=tmp_path)


def renormalising():
    options = {"load": lambda _: torch.arange(3), "loss": lambda model, x, _: model(x).sum()}
    fit(nn.Embedding(3, 9, max_norm=0.1), **options)


def with_callback(change):
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = optim.SGD(model.parameters(), 0.1)
    fit(model, optimizer, on_step=lambda _: change(model, optimizer))


def with_strange_state():
    optimizer = optim.SGD((model := mlp()).parameters(), 0.1)
    (scheduler := rates.StepLR(optimizer, 2)).log = sys.stderr
    fit(model, optimizer, scheduler=scheduler)


def with_backward(model, data, step):
    (value := squares(model, data, step)).backward()
    return value.detach()


REFUSALS = {
    r"loss called backward\(\)": lambda: fit(mlp(), loss=with_backward),
    "cannot be a MSELoss": lambda: fit(mlp(), loss=nn.MSELoss()),
    "LBFGS evaluates the loss": lambda: fit(m := mlp(), optim.LBFGS(m.parameters())),
    "lazy module": lambda: fit(nn.LazyLinear(1)),
    "meta device": lambda: fit(nn.Linear(4, 1, device="meta")),
    "none of the model's": lambda: fit(mlp(), optim.SGD(Network().parameters())),
    "another optimizer": lambda: fit(mlp(), scheduler=build()[2]),
    "scheduler must have": lambda: fit(mlp(), scheduler=lambda step: 0.1),
    r"state_dict\(\)\['log'\] is a": with_strange_state,
    "steps must be": lambda: fit(mlp(), steps=-1),
    "clip_norm must be": lambda: fit(mlp(), clip_norm=math.nan),
    "one number, not float": lambda: fit(mlp(), loss=lambda *_: 0.5),
    r"one number, not .*\[5, 1\]": lambda: fit(mlp(), loss=lambda model, x, _: model(x)),
    "no partition's loss depends": lambda: fit(mlp(), loss=lambda *a: squares(*a).detach()),
    "loss changed weight in place": renormalising,
    "on_step unfroze 0.weight": lambda: with_callback(lambda model, _: model.requires_grad_()),
    "on_step changed the optimizer": lambda: with_callback(
        lambda _, optimizer: optimizer.param_groups[0].update(lr=1.0)
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_cannot_work_is_refused(message):
    with pytest.raises(InvalidArgument, match=message):
        REFUSALS[message]()


def test_without_torch_the_import_says_what_to_install():
    code = "import sys; sys.modules['torch'] = None; import shoal.torch"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stderr.endswith("In shoal's directory: pip install '.[torch]'\n")
