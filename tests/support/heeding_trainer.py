"""A stock `Trainer` with `PreemptionCallback`. As a script it trains in the folders it gets."""

import os
import sys
import time
from pathlib import Path

import torch
import transformers
from support import heeding

from shoal.transformers import PreemptionCallback, last_checkpoint


class Model(torch.nn.Module):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.network = folder, heeding.network()

    def forward(self, row, x, labels):
        if self.training:
            heeding.record(self.folder, "rows", row.tolist())
        return {"loss": torch.nn.functional.mse_loss(self.network(x), labels)}


class AtStep(transformers.TrainerCallback):
    def __init__(self, act):
        self.act = act

    def on_step_begin(self, args, state, control, **parts):
        self.act(state.global_step + 1)


class Trainer(transformers.Trainer):
    def _save_rng_state(self, output_dir):
        folder = Path(output_dir).parent
        if self.args.process_index == 1 and (folder / "die").exists():
            while not Path(output_dir, "trainer_state.json").exists():
                time.sleep(0.02)
            time.sleep(0.5)  # in which the first rank must not delete the checkpoint before
            heeding.die_if_asked(folder)
        super()._save_rng_state(output_dir)


def train(folder, act=lambda step: None, heeds=True, **options):
    Path(folder).mkdir(exist_ok=True)
    settings = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.05,
        "save_strategy": "no",
        "save_total_limit": 1,
        "eval_strategy": "epoch",
        "use_cpu": True,
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    args = transformers.TrainingArguments(str(folder), **settings | options)
    transformers.set_seed(0)
    trainer = Trainer(
        Model(folder),
        args,
        train_dataset=heeding.rows(18 * args.world_size),  # 5 steps, of which the last is short
        eval_dataset=heeding.rows(4),
        callbacks=[AtStep(act), *[PreemptionCallback()] * heeds],
    )
    trainer.train(resume_from_checkpoint=last_checkpoint(folder))
    heeding.record_weights(folder, trainer.model.parameters())
    return trainer


if __name__ == "__main__":
    for name in sys.argv[1:]:
        done = train(
            name,
            lambda step, name=name: heeding.await_notice(name, step),
            heeds=name == "disturbed",
            dataloader_num_workers=1,
        )
        assert done.args.world_size == torch.distributed.get_world_size() == 2
        assert done.args.process_index == int(os.environ["RANK"])
    assert "shoal.transformers.trainer" not in sys.modules
