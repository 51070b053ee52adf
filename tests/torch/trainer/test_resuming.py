"""`train` called again in one process, and checkpoints whose settings differ from the script's."""

import pytest
import torch
from support.torch_trainer import digest
from torch import nn, optim
from torch.optim import lr_scheduler as rates

from shoal.errors import InvalidArgument
from shoal.torch import train
from shoal.torch.loop import replica


class Training:
    """A model with its optimizer and scheduler, which can be trained several times."""

    def __init__(self, schedule=None, kind=optim.SGD, **settings):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2))
        self.optimizer = kind(self.model.parameters(), **{"lr": 0.1} | settings)
        self.scheduler = schedule and schedule(self.optimizer)

    def run(self, steps=6, interrupt_after=None, **options):
        def on_step(report):
            if report.step == interrupt_after:
                raise KeyboardInterrupt

        train(
            self.model,
            self.optimizer,
            scheduler=self.scheduler,
            partitions=2,
            steps=steps,
            load=lambda _: torch.randn(5, 4),
            loss=lambda model, data, _: (model(data) - 1).square().mean(),
            on_step=on_step,
            **options,
        )
        return digest(self.model)

    def interrupt(self, step=2, **options):
        with pytest.raises(KeyboardInterrupt):
            self.run(interrupt_after=step, **options)


def cosine(length):
    return lambda optimizer: rates.CosineAnnealingLR(optimizer, length)


@pytest.mark.parametrize("step", [2, 5], ids=["halfway", "in the last callback"])
@pytest.mark.parametrize("has_directory", [True, False])
def test_an_interrupted_call_is_resumed_by_the_next(tmp_path, capsys, has_directory, step):
    training, checkpoint = Training(cosine(6), momentum=0.9), tmp_path if has_directory else None
    training.interrupt(step, checkpoint=checkpoint)
    assert training.run(checkpoint=checkpoint) == Training(cosine(6), momentum=0.9).run()
    assert "differ" not in capsys.readouterr().err


def test_a_new_model_resumes_the_checkpoint_of_an_interrupted_call(tmp_path):
    Training().interrupt(checkpoint=tmp_path)
    assert Training().run(interrupt_after=0, checkpoint=tmp_path) == Training().run()


def test_a_model_left_halfway_through_a_step_is_refused():
    training = Training()
    hook = training.optimizer.register_step_post_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        training.run()
    hook.remove()
    with pytest.raises(InvalidArgument, match="half applied"):
        training.run()


def test_a_new_optimizer_on_a_half_trained_model_says_that_it_starts_again(capsys):
    training = Training()
    training.interrupt()
    training.optimizer = optim.Adam(training.model.parameters())
    training.run()
    assert "starts from step 0" in capsys.readouterr().err


def one_cycle(top):
    return lambda optimizer: rates.OneCycleLR(optimizer, top, total_steps=9)


def warm_up(gamma):
    def schedule(optimizer):
        phases = [rates.LinearLR(optimizer), rates.ExponentialLR(optimizer, gamma)]
        return rates.SequentialLR(optimizer, phases, [2])

    return schedule


def plateau(patience):
    return lambda optimizer: rates.ReduceLROnPlateau(optimizer, "max", patience=patience)


def restarts(period):
    return lambda optimizer: rates.CosineAnnealingWarmRestarts(optimizer, period, 2)


CHANGES = {
    "T_max is 10, not 20": ({"schedule": cosine(10)}, {"schedule": cosine(20)}),
    ".lr is 0.1, not 0.2": ({}, {"lr": 0.2}),
    "initial_lr is 0.1, not 0.2": ({"schedule": cosine(9)}, {"lr": 0.2}),
    "momentum is 0.9, not 0.5": ({"momentum": 0.9}, {"momentum": 0.5}),
    "weight_decay is 0, not 0.1": ({"schedule": cosine(9)}, {"weight_decay": 0.1}),
    "betas is [0.9, 0.999], not [0.8, 0.9]": ({"kind": optim.Adam}, {"betas": (0.8, 0.9)}),
    "max_lr is 1, not 2": (
        {"kind": optim.Adam, "schedule": one_cycle(1)},
        {"schedule": one_cycle(2)},
    ),
    "gamma is 0.5, not 0.9": ({"schedule": warm_up(0.5)}, {"schedule": warm_up(0.9)}),
    "patience is 0, not 5": ({"schedule": plateau(0)}, {"schedule": plateau(5)}),
    "T_0 is 2, not 3": ({"schedule": restarts(2)}, {"schedule": restarts(3)}),
}


@pytest.mark.parametrize("is_recorded", [True, False], ids=["recorded", "as released"])
@pytest.mark.parametrize("words", CHANGES)
def test_a_checkpoint_names_the_settings_that_it_overrides(
    tmp_path, capsys, monkeypatch, restart, words, is_recorded
):
    def said(steps, settings):
        restart()
        Training(**settings).run(steps, checkpoint=tmp_path)
        return capsys.readouterr().err

    first, change = CHANGES[words]
    if not is_recorded:
        pack = replica.pack
        monkeypatch.setattr(
            replica,
            "pack",
            lambda state, what: pack({k: v for k, v in state.items() if k != "settings"}, what),
        )
    assert said(3, first) == said(4, first) == ""
    assert words in said(5, first | change)


def test_a_rate_that_a_hook_changes_is_not_reported(tmp_path, capsys, restart):
    for steps in (2, 4):
        restart()
        training = Training()
        training.optimizer.register_step_post_hook(
            lambda optimizer, *_: optimizer.param_groups[0].update(lr=0.01)
        )
        training.run(steps, checkpoint=tmp_path)
    assert capsys.readouterr().err == ""
