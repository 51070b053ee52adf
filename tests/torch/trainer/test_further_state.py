"""What `train` does about state beside its model, and about a model that is no longer finite."""

import copy
import itertools
import math
import sys

import pytest
import torch
from support.cli import shoal_run
from support.torch_trainer import digest

import shoal.torch
from shoal.errors import InvalidArgument


def fit(steps, load=lambda partition: torch.randn(3, 2), spoiled=None, **options):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    ema, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 0.1)
    optimizer.register_step_post_hook(lambda *_: ema.weight.data.lerp_(model.weight.data, 0.1))
    shoal.torch.train(
        model,
        optimizer,
        partitions=2,
        steps=steps,
        load=load,
        loss=lambda model, x, step: (
            model(torch.randn(2)).sum() * (math.nan if step == spoiled else 1)
        ),
        on_step=lambda report: math.isnan(report.loss),
        **{"state": {"ema": ema}} | options,
    )
    return digest(model, ema)


def test_further_objects_are_saved_and_a_nan_does_not_replace_them(tmp_path, restart, capsys):
    restart()
    fit(3, checkpoint=tmp_path)
    restart()
    fit(8, spoiled=5, checkpoint=tmp_path, clip_norm=1)
    assert "state['model']['weight'] is not finite" in capsys.readouterr().err
    restart()
    assert fit(8, checkpoint=tmp_path) == fit(8)


def test_an_iterator_from_load_draws_one_warning(capsys):
    fit(3, load=lambda partition: itertools.cycle([1]))
    assert capsys.readouterr().err.count("load returned an iterator, a cycle") == 1


def test_a_name_that_train_uses_is_refused():
    with pytest.raises(InvalidArgument, match="entry 'model' of its own"):
        fit(1, state={"model": {}})


def test_an_optimizer_with_a_generator_of_its_own_fails_the_job_when_a_worker_joins(tmp_path):
    script = """if True:
        import os, time, torch, shoal.torch
        class Noisy(torch.optim.SGD):
            noise = torch.Generator().manual_seed(0)
            def step(self):
                model.weight.data += torch.randn(2, generator=self.noise)
        def loss(model, data, step):
            if (step, os.environ["SHOAL_WORKER"], os.environ["SHOAL_RESTARTS"]) == (5, "1", "0"):
                os.kill(os.getpid(), 9)
            time.sleep(0.02)
            return model.weight.sum()
        model = torch.nn.Linear(2, 1)
        optimizer = Noisy(model.parameters())
        shoal.torch.train(model, optimizer, partitions=2, steps=None, load=int, loss=loss)
    """
    run = shoal_run("-n", "1:2", "--", sys.executable, "-c", script, cwd=tmp_path)
    assert run.code != 0
    assert "in state['model']['weight'], so their models would part" in run.stderr
