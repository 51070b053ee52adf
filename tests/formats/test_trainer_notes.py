"""The elastic `Trainer` resumes from a released `shoal_state.json`."""

import shutil

import pytest
from formats.released import HERE

from shoal.training.context import fixed_threads

transformers = pytest.importorskip("transformers")


def history(folder, resume=None):
    """Train until early stopping ends it. Step 5 has an unlogged loss, and has used up patience."""
    from support import hf_trainer as hf

    from shoal.transformers import Trainer

    options = {"save_steps": 5, "load_best_model_at_end": False, "metric_for_best_model": "loss"}
    stopping = transformers.EarlyStoppingCallback(2, early_stopping_threshold=9)
    args = hf.make_args(folder, optim="sgd", **options)
    trainer = hf.make_trainer(Trainer, args, dropout=0, callbacks=[stopping])
    with fixed_threads(1):
        trainer.train(resume)
    return hf.outcome_of(trainer)["history"]


def test_the_loss_the_place_and_the_patience_are_restored(tmp_path):
    expected = history(tmp_path)
    shutil.copy(HERE / "shoal-state-1.json", tmp_path / "checkpoint-5" / "shoal_state.json")
    resumed = history(tmp_path, tmp_path / "checkpoint-5")
    assert resumed == [pytest.approx(logs, rel=1e-4) for logs in expected]
    assert resumed[-1]["step"] == 6
