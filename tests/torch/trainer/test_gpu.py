"""`train` on a GPU, which the workers share. `test_alone.py` has more single-process GPU cases."""

import json
import os
import subprocess
import sys
import threading

import pytest
import torch
from support import torch_trainer, trainer, training
from support.cli import clean_environment, shoal_run
from support.torch_trainer import digest
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import shoal
from shoal.torch import train

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def command(**settings):
    gpu = f"CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES', '0')}"
    settings = json.dumps({"device": "cuda", **settings})
    return ["env", gpu, sys.executable, torch_trainer.__file__, settings]


def outcomes(directory):
    return [result["outcome"] for result in trainer.read_journal(directory, "result")]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    directory = tmp_path_factory.mktemp("alone")
    subprocess.run(command(), cwd=directory, env=clean_environment(directory), check=True)
    [outcome] = outcomes(directory)
    return outcome


@pytest.mark.parametrize("workers", [2, 3])
def test_workers_match_a_single_process_bitwise(workers, alone, tmp_path):
    run = shoal_run("-n", workers, "--", *command(), cwd=tmp_path)
    assert run.code == 0, run
    assert outcomes(tmp_path) == [alone] * workers
    assert len({entry["worker"] for entry in trainer.read_journal(tmp_path, "loss")}) == workers


def test_killed_workers_do_not_change_the_result(alone, tmp_path):
    faults = [
        {"at": "loss", "iteration": 3, "worker": 2},
        {"at": "optimizer", "iteration": 6, "worker": 0},
    ]
    run = shoal_run("-n", "3:3", "--", *command(faults=faults), cwd=tmp_path, timeout=170)
    assert run.code == 0, run
    assert training.fired(tmp_path) == [0, 1]
    assert outcomes(tmp_path) == [alone] * 3


def test_two_workers_resume_what_three_saved(alone, tmp_path):
    options = {"checkpoint": str(tmp_path / "saves")}
    for workers, steps in [(3, 5), (2, 12)]:
        (directory := tmp_path / str(workers)).mkdir()
        run = shoal_run("-n", workers, "--", *command(steps=steps, options=options), cwd=directory)
        assert run.code == 0, run
    assert min(entry["iteration"] for entry in trainer.read_journal(directory, "loss")) == 5
    assert outcomes(directory) == [alone] * 2


def squares(model, data, step):
    return (model(data) - 1).square().mean()


def fit(model, optimizer, **options):
    defaults = {"partitions": 3, "steps": 6, "loss": squares}
    defaults["load"] = lambda _: torch.randn(5, 4, device="cuda")
    return train(model, optimizer, **defaults | options)


@pytest.fixture
def resumes_exactly(tmp_path, restart):
    """A check that a resumed run equals an unbroken one. `build` makes a model and optimizer."""

    def run(build, steps, **options):
        restart()
        torch.manual_seed(0)
        model, optimizer = build()
        fit(model, optimizer, steps=steps, **options)
        state = [optimizer.state[parameter] for parameter in model.parameters()]
        devices = [{key: getattr(x, "device", None) for key, x in each.items()} for each in state]
        return digest(model, optimizer), devices

    def check(build, **options):
        halfway = run(build, 3, checkpoint=tmp_path, **options)
        assert run(build, 8, checkpoint=tmp_path, **options) == run(build, 8, **options) != halfway

    return check


OPTIMIZERS = "Adadelta Adafactor Adagrad Adam Adamax AdamW ASGD Muon NAdam RAdam RMSprop Rprop"


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {}) for name in OPTIMIZERS.split()]
    + [(name, {"capturable": True}) for name in ("Adam", "ASGD", "NAdam")]
    + [("AdamW", {"fused": True}), ("SGD", {"fused": True, "momentum": 0.9})],
    ids=str,
)
def test_an_optimizer_resumes_with_its_state_on_the_same_devices(name, options, resumes_exactly):
    def build():
        model = nn.Linear(4, 30, bias=False, device="cuda")
        return model, getattr(optim, name)(model.parameters(), **options)

    resumes_exactly(build)


def test_the_dropout_that_cudnn_keeps_a_state_for_follows_the_seed(resumes_exactly):
    def build():
        model = nn.LSTM(4, 8, num_layers=2, dropout=0.5, device="cuda")
        return model, optim.Adam(model.parameters())

    resumes_exactly(build, loss=lambda model, x, _: model(x)[0].square().mean())


def test_a_model_that_is_partly_on_the_cpu_under_autocast(resumes_exactly):
    def build():
        model = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4, device="cuda")])
        return model, optim.NAdam(model.parameters())

    def loss(model, x, step):
        with torch.autocast("cuda", torch.bfloat16):
            return model[1](model[0](x.cpu()).cuda()).square().mean()

    resumes_exactly(build, loss=loss)


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("kind", [optim.SparseAdam, optim.Adagrad])
def test_sparse_gradients_with_the_gpu_as_the_default_device(kind, resumes_exactly):
    def build():
        model = nn.Embedding(12, 3, sparse=True)
        return model, kind(model.parameters())

    with torch.device("cuda"):
        resumes_exactly(build, load=lambda partition: torch.arange(2) + partition)


def test_code_that_the_backward_pass_runs_again_knows_where_it_is():
    def layer(x):
        seen.append(shoal.current().partition)
        return model(x).sin()

    def loss(model, x, step):
        return checkpoint(layer, x, use_reentrant=False).sum()

    model, seen = nn.Linear(4, 4, device="cuda"), []
    fit(model, optim.SGD(model.parameters()), steps=1, loss=loss)
    assert seen == [0, 0, 1, 1, 2, 2]


def test_a_background_checkpoint_waits_for_an_optimizer_on_another_stream(
    tmp_path, monkeypatch, restart
):
    checkpoints, saved = {}, threading.Condition()

    def write(_, snapshot):
        with saved:
            state = snapshot.state.unpack(writable=True)
            checkpoints[snapshot.version.rounds] = state["model"]["bias"][0]
            saved.notify()

    def count_slowly(*_):
        torch.cuda._sleep(200_000_000)
        model.bias.detach().add_(1)

    def loss(model, data, step):
        with saved:
            assert not step or saved.wait_for(lambda: step in checkpoints, 60)
        return model.weight.sum()

    monkeypatch.setattr("shoal.training.checkpoint.in_directory.DirectoryCheckpoints.write", write)
    restart()
    with torch.cuda.stream(torch.cuda.Stream()):
        model = nn.Linear(4, 1, device="cuda")
        nn.init.zeros_(model.bias)
        (optimizer := optim.SGD(model.parameters())).register_step_post_hook(count_slowly)
        fit(model, optimizer, steps=4, loss=loss, checkpoint=tmp_path, checkpoint_every=0)
    assert checkpoints == {step: step for step in range(1, 5)}
