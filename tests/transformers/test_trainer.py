"""The elastic `Trainer` in one process: beside the stock one, resumed, and refusing."""

import json
import shutil
import subprocess
import sys

import accelerate
import numpy as np
import pytest
import torch
import transformers
from support import hf_trainer as hf

from shoal.errors import CheckpointError, InvalidArgument
from shoal.transformers import Seq2SeqTrainer, Trainer, elastic, support

BY_EPOCH = dict.fromkeys(("eval_strategy", "save_strategy", "logging_strategy"), "epoch")


class Events(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []

    def __getattribute__(self, name):
        if name.startswith("on_"):
            return lambda _, state, *__, **___: self.seen.append((name, state.global_step))
        return super().__getattribute__(name)


class EndEpochEarly(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step == 2


def assert_close(ours, stock):
    for a, b in zip(ours.model.parameters(), stock.model.parameters(), strict=True):
        torch.testing.assert_close(a, b, atol=1e-5, rtol=0)
    histories = (hf.outcome_of(trainer)["history"] for trainer in (ours, stock))
    for a, b in zip(*histories, strict=True):
        assert a == pytest.approx(b, rel=1e-4)


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({"eval_on_start": True}, {"callbacks": [transformers.EarlyStoppingCallback]}),
        (BY_EPOCH | {"save_total_limit": 1}, {"lora": True}),
        ({"num_train_epochs": 2.5, "label_smoothing_factor": 0.1}, {"callbacks": [EndEpochEarly]}),
        ({"max_steps": 7}, {"stream": True}),
        ({"activation_checkpointing": True, "include_for_metrics": ["inputs", "loss"]}, {}),
    ],
)
def test_without_randomness_it_is_the_stock_trainer_within_rounding(tmp_path, changes, options):
    def trained(kind, folder):
        # Adam would magnify the rounding of gradients that are nearly zero.
        args = hf.make_args(folder, optim="sgd", learning_rate=0.5, **changes)
        trainer, events = hf.make_trainer(kind, args, dropout=0, **options), Events()
        trainer.add_callback(events)
        trainer.train()
        trainer.train()
        trainer.evaluate()
        return trainer, events.seen, sorted(path.name for path in folder.iterdir())

    ours, *our_effects = trained(Trainer, tmp_path / "ours")
    stock, *stock_effects = trained(transformers.Trainer, tmp_path / "stock")
    assert_close(ours, stock)
    assert our_effects == stock_effects


def test_generation_is_the_stock_trainers(tmp_path):
    def predicted(kind):
        torch.manual_seed(0)
        sizes = {"vocab_size": 16, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1}
        config = transformers.T5Config(**sizes, dropout_rate=0, decoder_start_token_id=0)
        options = {"predict_with_generate": True, "generation_max_length": 6, "max_steps": 2}
        args = hf.make_args(tmp_path, transformers.Seq2SeqTrainingArguments, optim="sgd", **options)
        data = {"train_dataset": hf.rows(29), "eval_dataset": hf.rows(6)}
        trainer = kind(transformers.T5ForConditionalGeneration(config), args, **data)
        trainer.train()
        return trainer, trainer.predict(hf.rows(10))

    (ours, found), (stock, expected) = map(predicted, (Seq2SeqTrainer, transformers.Seq2SeqTrainer))
    assert_close(ours, stock)
    assert found.predictions.shape[0] == 10
    np.testing.assert_array_equal(found.predictions, expected.predictions)


def test_elastic_keeps_a_subclasses_methods(tmp_path):
    class Doubled(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            assert inputs["labels"].ndim == 2
            return super().training_step(model, inputs, num_items_in_batch / 2)

    def trained(kind):
        trainer = hf.make_trainer(kind, hf.make_args(tmp_path, optim="sgd"), dropout=0)
        trainer.train()
        return trainer

    assert issubclass(elastic(Doubled), Trainer)
    assert_close(trained(elastic(Doubled)), trained(Doubled))
    with pytest.raises(InvalidArgument, match="takes a subclass"):
        elastic(dict)


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({"save_steps": 1, "eval_strategy": "epoch", "load_best_model_at_end": False}, {}),
        (BY_EPOCH, {"lora": True}),
        ({"max_steps": 7}, {"stream": True}),
    ],
)
def test_resuming_from_any_checkpoint_gives_the_same_bits_and_history(tmp_path, changes, options):
    def outcome(resume=None):
        args = hf.make_args(tmp_path, save_total_limit=None, **changes)
        trainer = hf.make_trainer(Trainer, args, **options)
        trainer.train(resume)
        return hf.outcome_of(trainer)

    expected = outcome()
    folders = sorted(tmp_path.glob("checkpoint-*"))
    assert len(folders) >= 3
    for folder in folders:
        assert outcome(folder) == expected, folder.name


def test_a_save_that_was_cut_short_is_passed_over(tmp_path, capsys):
    def outcome(resume=None):
        stopping = transformers.EarlyStoppingCallback(2, early_stopping_threshold=9)
        args = hf.make_args(tmp_path, save_total_limit=None)
        trainer = hf.make_trainer(Trainer, args, callbacks=[stopping])
        assert trainer.train(resume).global_step == 6
        return hf.outcome_of(trainer)

    with pytest.raises(CheckpointError, match="No valid checkpoint"):
        outcome(True)
    expected = outcome()
    for resume in True, tmp_path / "checkpoint-6":
        (tmp_path / "checkpoint-6" / "trainer_state.json").write_text('{"best')
        assert outcome(resume) == expected
        assert "checkpoint-6 was not saved to its end" in capsys.readouterr().err
    with pytest.raises(CheckpointError, match="no complete checkpoint"):
        outcome(tmp_path / "absent")
    (tmp_path / "checkpoint-4" / "shoal_state.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(CheckpointError, match="version 2"):
        outcome(tmp_path / "checkpoint-4")


@pytest.mark.parametrize(
    "kinds", [(Trainer, transformers.Trainer), (transformers.Trainer, Trainer)]
)
def test_each_trainer_resumes_the_others_checkpoints(tmp_path, kinds):
    options = {"optim": "sgd", "save_total_limit": None, "load_best_model_at_end": False}
    first, second = (
        hf.make_trainer(kind, hf.make_args(tmp_path, **options), dropout=0) for kind in kinds
    )
    first.train()
    shutil.rmtree(tmp_path / "checkpoint-9")
    second.train(str(tmp_path / "checkpoint-4"))
    torch.testing.assert_close(second.model.state_dict(), first.model.state_dict())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("deepspeed", "zero.json"),
        ("fsdp", True),
        ("auto_find_batch_size", True),
        ("enable_jit_checkpoint", True),
        ("optim", "adalomo"),
        ("optim", "galore_adamw_layerwise"),
    ],
)
def test_what_cannot_keep_the_promise_is_refused_by_name(tmp_path, name, value):
    args = hf.make_args(tmp_path)
    setattr(args, name, value)
    with pytest.raises(InvalidArgument, match=f"support {name}.*PreemptionCallback"):
        hf.make_trainer(Trainer, args)


def test_searches_and_unknown_options_are_refused(tmp_path):
    trainer = hf.make_trainer(Trainer, hf.make_args(tmp_path))
    with pytest.raises(InvalidArgument, match="support hyperparameter_search"):
        trainer.hyperparameter_search(n_trials=2)
    trainer.run_options = {"partitions": 2}
    with pytest.raises(InvalidArgument, match="'partitions', but takes threads"):
        trainer.train()


def test_an_untested_release_is_named(monkeypatch, capsys):
    monkeypatch.setattr(accelerate, "__version__", "1.160.0")
    support.warn_of_untested_releases()
    assert "tested with accelerate 1.16, and this is 1.160.0" in capsys.readouterr().err


def test_importing_without_the_extra_says_what_to_install():
    script = "import sys; sys.modules['accelerate'] = None; import shoal.transformers"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "needs accelerate. In shoal's directory: pip install '.[transformers]'" in done.stderr
