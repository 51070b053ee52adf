"""`Run` on a GPU, and the same on the CPU over Gloo and on a device that counts its copies."""

import json
import os
import subprocess
import sys

import pytest
import torch
from support import device_loop, trainer, training
from support.cli import clean_environment, shoal_run
from support.torch_trainer import digest

from shoal.training.context import fixed_threads

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
needs_gpus = pytest.mark.skipif(torch.cuda.device_count() < 3, reason="needs three GPUs")
needs_pretence = pytest.mark.skipif(
    not hasattr(torch._C, "_acc"), reason="this torch has no devices written in Python"
)
pytestmark = pytest.mark.timeout(400)


def command(**settings):
    return [sys.executable, device_loop.__file__, json.dumps(settings)]


def facts(directory, what, key):
    return [entry[key] for entry in trainer.read_journal(directory, what)]


def alone(directory, **settings):
    (directory := directory / "alone").mkdir()
    environment = clean_environment(directory)
    subprocess.run(command(**settings), cwd=directory, env=environment, check=True)
    return directory


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_a_run_has_the_bits_of_plain_torch(device, restart):
    restart()
    model, _ = device_loop.with_run(device, 0)
    with fixed_threads(1):  # as in a run
        plain = device_loop.with_plain_torch(device)
    assert all(map(torch.equal, model.parameters(), plain.parameters()))


@pytest.mark.parametrize(
    ("device", "setting", "plane"),
    [
        pytest.param("cpu", "gloo", "DistributedPlane", marks=pytest.mark.long),
        pytest.param("cuda", "auto", "StagedPlane", marks=needs_gpu),
        pytest.param("cuda", "nccl", "DistributedPlane", marks=needs_gpus),
    ],
)
def test_a_kill_and_a_freeze_do_not_change_the_bits(device, setting, plane, tmp_path):
    is_staged = plane == "StagedPlane"
    point = "batch" if is_staged else "transfer"
    faults = [
        {"at": point, "step": 2, "worker": 0},
        {"at": point, "step": 5, "worker": 2, "do": "freeze"},
    ]
    settings = {"device": device, "dropout": 0.3}
    shared = ["env", f"CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES', '0')}"]
    options = {"round_timeout": 8 if device == "cpu" else 20}
    job = shared * is_staged + command(**settings, faults=faults, options=options)
    flags = "-n", "3:3", "--gpus", int(setting == "nccl")
    run = shoal_run(*flags, "--", *job, cwd=tmp_path, env={"SHOAL_GRADIENTS": setting}, timeout=300)
    assert run.code == 0, run
    assert training.fired(tmp_path) == [0, 1]
    assert 0 in facts(tmp_path, "result", "attempt")  # one worker outlived both
    assert facts(tmp_path, "plane", "kind")[-3:] == [plane] * 3
    assert ("share a GPU" in run.stderr) == is_staged
    [expected] = facts(alone(tmp_path, **settings), "result", "outcome")
    assert facts(tmp_path, "result", "outcome") == [expected] * 3


@needs_pretence
@pytest.mark.parametrize(
    "setting", [None, "gloo", pytest.param("host", marks=pytest.mark.long)], ids=str
)
def test_only_staging_copies_a_gradient_from_the_pretend_device(setting, tmp_path, restart):
    settings, workers = {"device": "pretend", "dropout": 0}, 2 if setting else 1
    if setting:
        job = "-n", "2:2", "--", *command(**settings)
        run = shoal_run(*job, cwd=tmp_path, env={"SHOAL_GRADIENTS": setting}, timeout=300)
        assert run.code == 0, run
    else:
        tmp_path = alone(tmp_path, **settings)
    # In step 0 a new group makes its trial.
    copies = [entry["most"] for entry in trainer.read_journal(tmp_path, "copied") if entry["step"]]
    assert len(copies) == workers * (device_loop.STEPS - 1 + 2)
    assert {most >= device_loop.WEIGHT_BYTES for most in copies} == {setting == "host"}
    restart()
    on_cpu = device_loop.with_run("cpu", 0), device_loop.with_train("cpu", lambda _: None)
    assert facts(tmp_path, "result", "outcome") == [[digest(*each) for each in on_cpu]] * workers
