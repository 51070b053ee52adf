"""`PreemptionCallback` in stock Lightning, outside a job, where the notice is SIGTERM."""

import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from support.heeding import recorded
from support.heeding_lightning import fit

from shoal import ShoalError
from shoal.lightning import ElasticStrategy, PreemptionCallback, last_checkpoint


def stop(folder, batch, **options):
    with pytest.raises(SystemExit, match="143"):
        fit(folder, lambda now: now == batch and signal.raise_signal(signal.SIGTERM), **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"val_check_interval": 2, "max_epochs": -1, "max_steps": 9},
        {"loader": {"generator": True}},
        {"loader": {"num_workers": 1}},
    ],
    ids=["plain", "validation inside epochs", "a loader's generator", "loader processes"],
)
def test_a_stopped_fit_ends_as_an_undisturbed_one(tmp_path, options):
    handler = signal.getsignal(signal.SIGTERM)
    fit(tmp_path / "calm", heeds=False, **options)
    for batch, saved in ((1, "0-batch=2"), (5, "1-batch=0"), (7, "1-batch=2"), (8, "1-batch=4")):
        stop(tmp_path, batch, **options)
        assert [path.name for path in tmp_path.glob("pre*")] == [f"preempted-epoch={saved}.ckpt"]
    fit(tmp_path, **options)
    for kind in ("rows", "validations", "means", "weights"):
        assert recorded(tmp_path, kind) == recorded(tmp_path / "calm", kind)
    assert signal.getsignal(signal.SIGTERM) == handler


def test_persistent_loader_processes_keep_the_order_and_the_dropout(tmp_path, monkeypatch):
    monkeypatch.setattr("support.heeding_lightning.Noisy", list)
    loader = {"num_workers": 1, "persistent_workers": True}
    fit(tmp_path / "calm", heeds=False, loader=loader)
    for batch in (1, 7):
        stop(tmp_path, batch, loader=loader)
    fit(tmp_path, loader=loader)
    assert recorded(tmp_path, "weights") == recorded(tmp_path / "calm", "weights")


@pytest.mark.parametrize(
    ("every", "kept"), [({"every_n_train_steps": 2}, 7), ({"save_on_train_epoch_end": True}, 5)]
)
def test_a_crash_goes_back_to_a_periodic_checkpoint_and_its_batch(tmp_path, every, kept):
    fit(tmp_path / "calm", heeds=False)
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, lambda batch: 1 / (batch - 9), callbacks=[ModelCheckpoint(tmp_path, **every)])
    fit(tmp_path, callbacks=[ModelCheckpoint(tmp_path, **every)])
    assert recorded(tmp_path, "rows")[8:] == recorded(tmp_path / "calm", "rows")[kept:]


def test_half_a_checkpoint_or_only_weights_is_passed_over(tmp_path):
    assert last_checkpoint(tmp_path / "absent") is None
    stop(tmp_path, 1)
    whole = Path(last_checkpoint(tmp_path))
    (tmp_path / "last.ckpt").write_bytes(whole.read_bytes()[:-100])
    (tmp_path / "preempted-epoch=1-batch=0.partial").write_bytes(whole.read_bytes())
    (tmp_path / "sharded.ckpt").mkdir()
    torch.save({"state_dict": {}}, tmp_path / "weights.ckpt")
    assert last_checkpoint(tmp_path) == str(whole)


def test_what_it_cannot_serve_is_refused(tmp_path):
    with pytest.raises(ShoalError, match="is a URL"):
        PreemptionCallback("memory://checkpoints")
    with pytest.raises(ShoalError, match="saves by itself"):
        fit(tmp_path, strategy=ElasticStrategy())
