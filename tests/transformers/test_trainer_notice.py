"""`PreemptionCallback` in the stock `Trainer`, outside a job, where the notice is SIGTERM."""

import shutil
import signal

import pytest
from support.heeding import recorded
from support.heeding_trainer import train

from shoal import ShoalError
from shoal.transformers import last_checkpoint


def stop(folder, step, **options):
    with pytest.raises(SystemExit, match="143"):
        train(folder, lambda now: now == step and signal.raise_signal(signal.SIGTERM), **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"save_strategy": "steps", "save_steps": 5},
        {"save_strategy": "best", "metric_for_best_model": "loss"},
        {
            "lr_scheduler_type": "reduce_lr_on_plateau",
            "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.999},
        },
        {"dataloader_num_workers": 1, "dataloader_persistent_workers": True, "eval_strategy": "no"},
    ],
    ids=["plain", "periodic saves", "best", "plateau", "persistent processes"],
)
def test_a_stopped_training_ends_as_an_undisturbed_one(tmp_path, options):
    handler = signal.getsignal(signal.SIGTERM)
    train(tmp_path / "calm", heeds=False, **options)
    for step in (2, 5, 9):
        stop(tmp_path, step, **options)
    assert train(tmp_path, **options).args.save_total_limit == 1
    for kind in ("rows", "weights"):
        assert recorded(tmp_path, kind) == recorded(tmp_path / "calm", kind)
    assert len(list(tmp_path.glob("checkpoint-*"))) == 1
    assert signal.getsignal(signal.SIGTERM) == handler


def test_a_save_cut_short_is_passed_over_and_displaces_no_whole_one(tmp_path):
    assert last_checkpoint(tmp_path / "absent") is None
    stop(tmp_path, 2)
    for step, lacking in ((8, "shoal_complete"), (9, "trainer_state.json")):
        copy = shutil.copytree(tmp_path / "checkpoint-2", tmp_path / f"checkpoint-{step}")
        (copy / lacking).unlink()
    assert last_checkpoint(tmp_path) == str(tmp_path / "checkpoint-2")
    stop(tmp_path, 3)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-3"]


def test_a_checkpoint_from_before_the_callback_was_added_counts(tmp_path):
    train(tmp_path, heeds=False, save_strategy="epoch", num_train_epochs=1)
    stop(tmp_path, 7)
    assert len(recorded(tmp_path, "rows")) == 9 + 4


@pytest.mark.parametrize("name", ["save_only_model", "ignore_data_skip"])
def test_options_that_would_lose_work_are_refused(tmp_path, name):
    with pytest.raises(ShoalError, match=name):
        train(tmp_path, **{name: True})
