"""A worker of `benchmarks/trainer_steps.py`, for either Trainer."""

import json
import sys
import time
from itertools import pairwise
from pathlib import Path

import torch
import transformers

import shoal.transformers

WARM_UP = 5
plan = json.loads(sys.argv[1])
is_elastic = plan["side"] == "elastic"
Trainer = shoal.transformers.Trainer if is_elastic else transformers.Trainer
ends: list[float] = []


class Clock(transformers.TrainerCallback):
    def on_step_end(self, *_, **__):
        ends.append(time.perf_counter())


torch.manual_seed(0)
sizes = {"vocab_size": 2048, "n_positions": 64, "n_embd": 256, "n_layer": 4, "n_head": 4}
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(2048, (4096, 64))]
args = transformers.TrainingArguments(
    plan["directory"],
    max_steps=WARM_UP + plan["steps"],
    per_device_train_batch_size=4,
    gradient_accumulation_steps=plan["batches"] // (1 if is_elastic else plan["workers"]),
    save_strategy="no",
    disable_tqdm=True,
    use_cpu=True,
    ddp_find_unused_parameters=False,
)
assert args.world_size == (1 if is_elastic else plan["workers"])
trainer = Trainer(model, args, train_dataset=rows, callbacks=[Clock()])
trainer.train()
if trainer.is_world_process_zero():
    seconds = [end - start for start, end in pairwise(ends[WARM_UP - 1 :])]
    Path(plan["directory"], "seconds.json").write_text(json.dumps(seconds))
