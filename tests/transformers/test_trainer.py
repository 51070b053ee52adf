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
from shoal.torch.loop.loop import Loop
from shoal.training.calls import CallHistory
from shoal.training.elastic import driver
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
        trainer = hf.make_generating_trainer(kind, tmp_path, dropout=0)
        trainer.train()
        return trainer, trainer.predict(hf.rows(10))

    (ours, found), (stock, expected) = map(predicted, (Seq2SeqTrainer, transformers.Seq2SeqTrainer))
    assert_close(ours, stock)
    assert found.predictions.shape[0] == 10
    np.testing.assert_array_equal(found.predictions, expected.predictions)


def test_what_a_batch_logs_and_decides_is_as_in_the_stock_trainer(tmp_path):
    def trained(kind):
        trainer = hf.make_trainer(
            hf.talkative(kind), hf.make_args(tmp_path, optim="sgd"), dropout=0
        )
        trainer.train()
        return trainer

    ours = trained(Trainer)
    assert_close(ours, trained(transformers.Trainer))
    assert sum("batch_loss" in logs for logs in ours.state.log_history) == 30


def test_labels_are_not_counted_for_a_model_that_takes_no_count(tmp_path, monkeypatch):
    def trained(kind):
        trainer = hf.make_trainer(kind, hf.make_args(tmp_path, optim="sgd"), dropout=0)
        trainer.model_accepts_loss_kwargs = False
        trainer.train()
        return trainer

    names, share = set(), Loop.map

    def noting(loop, task, count, name, **options):
        names.add(name)
        return share(loop, task, count, name, **options)

    monkeypatch.setattr(Loop, "map", noting)
    assert_close(trained(Trainer), trained(transformers.Trainer))
    assert "prediction_step" in names
    assert "get_batch_samples" not in names


def test_run_options_set_the_threads_and_a_checkpoint_that_resumes_by_itself(tmp_path, monkeypatch):
    class Crash(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            assert torch.get_num_threads() == 2
            if state.global_step == crash_at:
                raise ZeroDivisionError

    def outcome(name, **options):
        monkeypatch.setattr(driver, "_calls_alone", CallHistory())  # as in a new process
        args = hf.make_args(tmp_path / name, num_train_epochs=2)
        trainer = hf.make_trainer(Trainer, args, callbacks=[hf.Decay(), Crash()])
        trainer.run_options = {"threads": 2, **options}
        trainer.train()
        return hf.outcome_of(trainer)

    crash_at = None
    expected = outcome("whole")
    crash_at = 4
    with pytest.raises(ZeroDivisionError):
        outcome("cut", checkpoint=tmp_path / "saves")
    crash_at = 0
    assert outcome("cut", checkpoint=tmp_path / "saves") == expected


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
        ("parallelism_config", True),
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


def test_other_kinds_of_parallelism_and_other_loops_are_refused(tmp_path, monkeypatch):
    class OwnLoop(transformers.Trainer):
        def _inner_training_loop(self, *_, **__):
            raise NotImplementedError

    with pytest.raises(InvalidArgument, match=r"support OwnLoop\._inner_training_loop"):
        elastic(OwnLoop)
    args, model = hf.make_args(tmp_path), hf.make_model()
    for holder, name, value, named in [
        (type(model), "is_distributed_loading_by_transformers", True, "a model with a distributed"),
        (type(args), "world_size", 2, "torchrun"),
        (type(args), "n_gpu", 2, "DataParallel over 2 GPUs"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(holder, name, value, raising=False)
            with pytest.raises(InvalidArgument, match=f"support {named}"):
                Trainer(model, args)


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
