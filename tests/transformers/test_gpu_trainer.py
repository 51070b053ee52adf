"""The elastic `Trainer` on a GPU, which the workers share, and the same on the CPU."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers
from support import hf_trainer as hf
from support import trainer, training
from support.cli import clean_environment, shoal_run

from shoal.transformers import Trainer

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DEVICES = [pytest.param("cpu", marks=pytest.mark.long), pytest.param("cuda", marks=needs_gpu)]
pytestmark = [pytest.mark.parametrize("device", DEVICES), pytest.mark.timeout(900)]


def outcomes(directory):
    return [result["outcome"] for result in trainer.read_journal(directory, "result")]


def test_it_is_the_stock_trainer_within_rounding(device, tmp_path):
    def trained(kind, folder):
        # Adam would magnify the rounding of gradients that are nearly zero.
        args = hf.make_args(folder, optim="sgd", learning_rate=0.5, use_cpu=device == "cpu")
        args._n_gpu = min(args.n_gpu, 1)
        (trainer := hf.make_trainer(kind, args, dropout=0)).train()
        assert trainer.model.device.type == device
        return trainer.model.state_dict()

    ours, stock = trained(Trainer, tmp_path / "a"), trained(transformers.Trainer, tmp_path / "b")
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=0)


def test_a_killed_leader_does_not_change_the_bits(device, tmp_path):
    def command(**settings):
        gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        settings["args"] = {"use_cpu": device == "cpu", "full_determinism": True}
        script = sys.executable, hf.__file__, json.dumps(settings)
        return ["env", f"CUDA_VISIBLE_DEVICES={gpu}", *script]

    faults = [{"at": "batch", "step": 3, "leader": True}]
    run = shoal_run("-n", "2:2", "--", *command(faults=faults), cwd=tmp_path, timeout=800)
    assert run.code == 0, run
    assert training.fired(tmp_path) == [0]
    (alone := tmp_path / "alone").mkdir()
    subprocess.run(command(), cwd=alone, env=clean_environment(alone), check=True)
    assert outcomes(tmp_path) == outcomes(alone) * 2
