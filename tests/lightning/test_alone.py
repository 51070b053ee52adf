"""`ElasticStrategy` under plain `python`: against stock Lightning, resumed, and misused."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch import callbacks
from support import lightning_fit
from support.lightning_fit import QUIET, Classifier, Data, files, rows, run
from support.torch_trainer import digest
from torch.utils.data import DataLoader, IterableDataset

import shoal
from shoal.errors import InvalidArgument


def fit(model, *loaders, strategy=None, **options):
    options = QUIET | {"max_epochs": 2, "logger": False, "enable_checkpointing": False} | options
    strategy = strategy or shoal.lightning.ElasticStrategy()
    trainer = lightning.Trainer(strategy=strategy, accumulate_grad_batches=4, **options)
    trainer.fit(model, *(loaders or [Data()]))
    return trainer


def numbers(history):
    return [{name: float(value) for name, value in row.items() if value} for row in history]


@pytest.mark.parametrize(
    "settings",
    [
        {"patience": 2, "hooks": 1},
        {"trainer": {"max_steps": 5, "val_check_interval": 3, "limit_train_batches": 9}},
        {"epochs": 2, "trainer": {"reload_dataloaders_every_n_epochs": 1}},
    ],
)
def test_without_randomness_it_matches_stock_lightning(tmp_path, settings):
    settings = settings | {"is_random": False}
    ours, trainer = run(settings, tmp_path / "ours")
    stock, stock_trainer = run(settings, tmp_path / "stock", strategy="auto")
    for name in "epochs", "steps", "best", "predicted":
        assert ours[name] == stock[name]
    weights = trainer.lightning_module.state_dict(), stock_trainer.lightning_module.state_dict()
    torch.testing.assert_close(*weights)
    (history, saved), (stock_history, stock_saved) = (
        files(tmp_path / x) for x in ("ours", "stock")
    )
    assert saved.keys() == stock_saved.keys()
    assert numbers(history) == [pytest.approx(row, rel=1e-4) for row in numbers(stock_history)]


class Crash(lightning.Callback):
    def __init__(self, step):
        self.step = step

    def on_before_zero_grad(self, trainer, *_):
        if trainer.global_step == self.step:
            raise ZeroDivisionError


@pytest.mark.parametrize("step", [3, 5])
def test_a_resumed_fit_has_the_same_bits_history_and_files(tmp_path, restart, step):
    settings = {"epochs": 3, "hooks": 1}
    expected, _ = run(settings, tmp_path / "whole")
    settings["options"] = {"checkpoint": tmp_path / "saves"}
    restart()
    with pytest.raises(ZeroDivisionError):
        run(settings | {"callbacks": [Crash(step)]}, tmp_path / "cut")
    restart()
    assert run(settings | {"callbacks": [Crash(0)]}, tmp_path / "cut")[0] == expected
    assert files(tmp_path / "cut") == files(tmp_path / "whole")


class Noise(torch.utils.data.Dataset):
    def __init__(self):
        self.generator = torch.Generator()

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.randn(8) + torch.randn(8, generator=self.generator), index % 3


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_random_validation_does_not_depend_on_the_earlier_ones(tmp_path, restart, options):
    def last_loss(*extra, **saving):
        restart()
        held_out = DataLoader(Noise(), 3, shuffle=True, generator=torch.Generator(), **options)
        loaders, strategy = (DataLoader(rows(48), 5), held_out), shoal.lightning.ElasticStrategy
        trainer = fit(Classifier(), *loaders, strategy=strategy(**saving), callbacks=list(extra))
        return trainer.callback_metrics["val_loss"]

    with pytest.raises(ZeroDivisionError):
        last_loss(Crash(4), checkpoint=tmp_path)
    assert last_loss(Crash(0), checkpoint=tmp_path) == last_loss()


def test_a_finished_fit_is_loaded_whole_and_can_be_extended(tmp_path, restart):
    options = {"options": {"checkpoint": tmp_path / "saves"}}
    first, _ = run({"epochs": 1} | options, tmp_path / "parts")
    restart()
    assert run({"epochs": 1, "callbacks": [Crash(0)]} | options, tmp_path / "parts")[0] == first
    restart()
    longer, _ = run({"epochs": 2, "callbacks": [Crash(0)]} | options, tmp_path / "parts")
    assert longer == run({"epochs": 2}, tmp_path / "whole")[0]


class Plain(Classifier):
    """Lightning's checkpoint lacks the epoch's sums, which the plateau scheduler follows."""

    def configure_optimizers(self):
        optimizers, schedulers = super().configure_optimizers()
        return optimizers, schedulers[:2]


@pytest.mark.parametrize("every", [{"every_n_train_steps": 1}, {"every_n_epochs": 1}])
def test_ckpt_path_goes_on_at_the_next_batch(tmp_path, every):
    saver = callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **every)
    expected = digest(fit(Plain(), callbacks=[saver], enable_checkpointing=True).lightning_module)
    paths = [path for step in (2, 3) if (path := tmp_path / f"step={step}.ckpt").exists()]
    assert paths
    for path in paths:
        options = QUIET | {"logger": False, "enable_checkpointing": False, "max_epochs": 2}
        strategy = shoal.lightning.ElasticStrategy()
        trainer = lightning.Trainer(strategy=strategy, accumulate_grad_batches=4, **options)
        trainer.fit(model := Plain(), Data(), ckpt_path=path)
        assert (trainer.global_step, digest(model)) == (6, expected)


def test_a_stream_trains_as_its_rows_do():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(rows(48))

    models = Classifier(), Classifier()
    for model, data in zip(models, (Stream(), rows(48)), strict=True):
        assert fit(model, DataLoader(data, 5), DataLoader(rows(14), 5)).global_step == 6
    assert digest(models[0]) == digest(models[1])


def test_the_seed_is_that_of_seed_everything(monkeypatch):
    def trained(**options):
        strategy = shoal.lightning.ElasticStrategy(**options)
        return digest(fit(Classifier(), strategy=strategy, max_epochs=1).lightning_module)

    default, seven = trained(), trained(seed=7)
    monkeypatch.setenv("PL_GLOBAL_SEED", "7")
    assert trained() == seven != default


def test_training_step_may_compute_a_metric_and_ask_to_stop():
    class Stopping(Classifier):
        def training_step(self, batch, batch_idx):
            output = super().training_step(batch, batch_idx)
            self.log("so_far", self.accuracy.compute())
            self.trainer.should_stop |= batch_idx == 7
            return output

    trainer = fit(Stopping(), max_time="00:01:00:00")
    assert trainer.global_step == 2
    assert 0 < trainer.callback_metrics["so_far"] <= 1


def test_the_example_learns_the_digits(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in "PL_GLOBAL_SEED", "PL_SEED_WORKERS":  # so that the example's are undone
        monkeypatch.setenv(name, "0")
    script = Path(__file__).parents[2] / "examples" / "lightning_classifier.py"
    runpy.run_path(str(script), run_name="__main__")
    assert float(re.findall(r"accuracy ([\d.]+)%", capsys.readouterr().out)[-1]) >= 94


def test_progress_bars_and_mixed_precision_work(capsys):
    trainer = fit(Classifier(), enable_progress_bar=True, precision="bf16-mixed")
    assert "10/10" in capsys.readouterr().out
    assert trainer.validate(datamodule=Data(), model=trainer.lightning_module)[0]["val_loss"] < 1


class Manual(Classifier):
    automatic_optimization = False


class Counting(Classifier):
    def __init__(self):
        super().__init__()
        self.seen = 0

    def training_step(self, batch, batch_idx):
        self.seen += 1
        return super().training_step(batch, batch_idx)


class Mixing(Classifier):
    def on_train_batch_start(self, batch, batch_idx):
        batch[0].mul_(2)


class SecondOrder(Classifier):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters())


@pytest.mark.parametrize(
    ("model", "loaders", "options", "name"),
    [
        (Counting, [], {}, "changes self.seen"),
        (Mixing, [], {}, "on_train_batch_start"),
        (SecondOrder, [], {}, "LBFGS"),
        (Classifier, [{"a": DataLoader(rows(9))}], {}, "collection of training loaders"),
        (Classifier, [], {"devices": 2}, "several devices"),
        (Classifier, [], {"val_check_interval": "00:00:01:00"}, "val_check_interval"),
        (Classifier, [], {"callbacks": [callbacks.StochasticWeightAveraging(0.1)]}, "Stochastic"),
    ],
)
def test_what_cannot_keep_the_promise_is_refused_by_name(model, loaders, options, name):
    with pytest.raises(InvalidArgument, match=f"{name}.*PreemptionCallback"):
        fit(model(), *loaders, **options)


def test_manual_optimization_is_refused():
    trainer = lightning.Trainer(strategy=shoal.lightning.ElasticStrategy(), logger=False)
    with pytest.raises(InvalidArgument, match=r"manual optimization.*shoal\.torch\.Run"):
        trainer.fit(Manual(), Data())


def test_the_other_package_is_turned_down_with_the_remedy():
    import pytorch_lightning

    with pytest.raises(ValueError, match="import lightning, not pytorch_lightning"):
        pytorch_lightning.Trainer(strategy=shoal.lightning.ElasticStrategy())


def test_an_untested_version_gets_a_warning(monkeypatch, capsys):
    monkeypatch.setattr(lightning, "__version__", "2.60.0")
    shoal.lightning.ElasticStrategy()
    assert "this is 2.60.0" in capsys.readouterr().err


def test_a_launchers_variables_are_ignored(tmp_path, monkeypatch):
    variables = {"RANK": 3, "WORLD_SIZE": 4, "SLURM_NTASKS": 4, "SLURM_JOB_NAME": "train"}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(lightning.pytorch.utilities.rank_zero_only, "rank", 3)
    _, trainer = run({"epochs": 1}, tmp_path)
    assert (trainer.global_rank, trainer.global_step) == (0, lightning_fit.STEPS_IN_EPOCH)
    assert all(files(tmp_path))


def test_without_the_extra_the_import_says_what_to_install():
    code = "import sys, shoal; sys.modules['lightning'] = None; shoal.lightning"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install '.[lightning]'" in result.stderr
