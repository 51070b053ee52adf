"""A `shoal.transformers.Trainer` script for fault injection: `python hf_trainer.py SETTINGS_JSON`.

It uses the faults and the journal of `trainer.py`. It has shuffling, dropout, uneven token counts,
short steps, evaluations, checkpoints, a callback that remembers, and one that reports.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import transformers
from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from support import trainer as faults
from support.torch_trainer import digest

STEPS = 9  # 3 epochs, each of steps with 4, 4 and 2 batches
TIMINGS = ("runtime", "per_second", "preparation_time")


def rows(count):
    tokens = torch.randint(1, 16, (count, 8), generator=torch.Generator().manual_seed(count))
    labels = [row.masked_fill(torch.arange(8) > 2 + at % 6, -100) for at, row in enumerate(tokens)]
    return [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(rows(self.count))


def make_model(dropout=0.2, lora=False):
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    config = transformers.GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    if lora:
        import peft

        options = {"lora_dropout": dropout, "fan_in_fan_out": True, "task_type": "CAUSAL_LM"}
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, **options))
    return model


def make_args(output_dir, kind=transformers.TrainingArguments, **changes):
    options = {
        "per_device_train_batch_size": 3,
        "per_device_eval_batch_size": 4,
        "gradient_accumulation_steps": 4,
        "num_train_epochs": 3,
        "learning_rate": 0.02,
        "logging_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "save_total_limit": 2,
        "load_best_model_at_end": True,
        "include_num_input_tokens_seen": "all",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    return kind(str(output_dir), **options | changes)


def accuracy(prediction):
    return {"accuracy": (prediction.predictions[:, :-1] == prediction.label_ids[:, 1:]).mean()}


def make_trainer(kind, args, *, stream=False, callbacks=(), **model):
    data = Stream if stream else rows
    return kind(
        make_model(**model),
        args,
        train_dataset=data(29),
        eval_dataset=data(18),
        compute_metrics=accuracy,
        preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
        callbacks=list(callbacks),
    )


def make_generating_trainer(kind, output_dir, dropout=0.2):
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1}
    config = transformers.T5Config(**sizes, dropout_rate=dropout, decoder_start_token_id=0)
    options = {"predict_with_generate": True, "generation_max_length": 6, "max_steps": 2}
    args = make_args(output_dir, transformers.Seq2SeqTrainingArguments, optim="sgd", **options)
    data = {"train_dataset": rows(29), "eval_dataset": rows(6)}
    return kind(transformers.T5ForConditionalGeneration(config), args, **data)


def talkative(kind):
    """Return a subclass that logs each batch's loss, and evaluates after the short batch."""

    class Talkative(kind):
        def compute_loss(self, model, inputs, return_outputs=False, **options):
            found = super().compute_loss(model, inputs, return_outputs, **options)
            if model.training:
                self.log({"batch_loss": found.item()})
                self.control.should_evaluate |= len(inputs["input_ids"]) == 2
            return found

    return Talkative


def generate(output_dir):
    """Train a model that takes no count of labels, and sample from it. Return the outcome."""
    from shoal.transformers import Seq2SeqTrainer

    trainer = make_generating_trainer(talkative(Seq2SeqTrainer), output_dir)
    trainer.args.max_steps, trainer.model_accepts_loss_kwargs = 4, False
    trainer.train()
    sampled = trainer.predict(rows(10), do_sample=True).predictions
    return outcome_of(trainer) | {"sampled": sampled.tolist()}


def without_timings(logs):
    return {key: value for key, value in logs.items() if not key.endswith(TIMINGS)}


def outcome_of(trainer):
    history = [without_timings(logs) for logs in trainer.state.log_history]
    return {"digest": digest(trainer.model), "history": history}


class Decay(TrainerCallback):
    """Changes the model by what it remembers, in each kind of event that a joiner could repeat."""

    def on_train_begin(self, args, state, control, **_):
        self.epochs, self.began = 0, time.time()

    def on_epoch_begin(self, args, state, control, model, **_):
        self.epochs += 1
        with torch.no_grad():
            trained = next(p for p in model.parameters() if p.requires_grad)
            trained.mul_(1 - 0.01 * self.epochs * torch.rand(()))


class Reporter(TrainerCallback):
    """Opens a file on process zero, as TensorBoard's callback does."""

    def on_train_begin(self, args, state, control, **_):
        if state.is_world_process_zero:
            self.file = open("reported", "a", buffering=1)  # noqa: SIM115

    def on_log(self, args, state, control, logs, **_):
        faults.fault_point("log", step=state.global_step, leader=args.should_save)
        if state.is_world_process_zero:
            print(json.dumps([state.global_step, logs.get("loss")]), file=self.file)


class Pace(TrainerCallback):
    """Slows the training until a file exists. Only the leader's decision to stop counts."""

    def on_step_end(self, args, state, control, **_):
        faults.record("update", step=state.global_step)
        faults.fault_point("update", step=state.global_step)
        time.sleep(faults.SETTINGS.get("pause", 0))
        control.should_training_stop |= Path("enough").exists()


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == self.step


def watched(kind):
    """Return a subclass with fault points, whose methods must get real batches."""

    class Watched(kind):
        def point(self, name):
            facts = {"step": self.state.global_step, "training": self.is_in_train}
            faults.record(name, **facts)
            faults.fault_point(name, leader=self.args.should_save, **facts)

        def training_step(self, model, inputs, num_items_in_batch=None):
            assert inputs["input_ids"].ndim == 2
            self.point("batch")
            return super().training_step(model, inputs, num_items_in_batch)

        def prediction_step(self, model, inputs, *others, **options):
            assert inputs["input_ids"].ndim == 2
            self.point("prediction")
            return super().prediction_step(model, inputs, *others, **options)

        def _save_optimizer_and_scheduler(self, output_dir):
            self.point("save")
            super()._save_optimizer_and_scheduler(output_dir)

    return Watched


def run(settings, output_dir, *, is_watched=False):
    """Train, predict and save. Return the outcome, and whether this worker leads."""
    args = make_args(output_dir, **settings.get("args", {}))
    from shoal.transformers import Trainer  # after the arguments, which may have started a group

    callbacks = [transformers.EarlyStoppingCallback(settings.get("patience", 999))]
    callbacks += [] if settings.get("resume") else [Decay()]
    callbacks += [Reporter(), Pace()] if is_watched else [StopAt(settings.get("stop_at"))]
    kind = watched(Trainer) if is_watched else Trainer
    trainer = make_trainer(kind, args, callbacks=callbacks, **settings.get("model", {}))
    assert not torch.distributed.is_initialized()
    if is_watched:
        trainer.run_options = settings.get("run_options", {})
        if settings.get("late") == faults.WORKER:
            faults.wait_for(lambda: faults.read_journal(".", "result"))
    for _ in range(settings.get("calls", 1)):
        output = trainer.train(settings.get("resume") and get_last_checkpoint(output_dir))
    trainer.save_model()
    predicted = trainer.predict(rows(22))
    results = {
        "steps": output.global_step,
        "loss": output.training_loss,
        "predictions": predicted.predictions.tolist(),
        "metrics": without_timings(predicted.metrics),
        "best": os.path.basename(trainer.state.best_model_checkpoint),
    }
    return outcome_of(trainer) | results, trainer.is_world_process_zero()


if __name__ == "__main__":
    faults.SETTINGS.update(json.loads(sys.argv[1]))
    outcome, is_leader = run(faults.SETTINGS, "out", is_watched=True)
    if faults.SETTINGS.get("generates"):
        faults.record("generated", outcome=generate("generated"))
    faults.record("result", outcome=outcome, leader=is_leader)
