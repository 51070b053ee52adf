"""A Lightning script that trains without end in its first run, and briefly once it has resumed."""

import os
import time
from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def on_train_start(self):
        self.first_step = self.global_step
        print(f"rank {self.global_rank} of {self.trainer.world_size} from step {self.first_step}")

    def training_step(self, batch):
        time.sleep(0.02)
        return self.layer(batch).square().mean()

    def on_train_batch_end(self, *_):
        if self.global_step >= 3:
            Path(f"training-{self.global_rank}").touch()
        if self.first_step and self.global_step >= self.first_step + 3:
            self.trainer.should_stop = True


if __name__ == "__main__":
    nodes = int(os.environ["SLURM_NNODES"])
    trainer = lightning.Trainer(
        accelerator="cpu",
        num_nodes=nodes,
        strategy="ddp" if nodes > 1 else "auto",
        max_epochs=-1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    # The loader's process has no handler for SIGUSR1, so that signal must reach only the task.
    trainer.fit(Model(), DataLoader(torch.ones(100_000, 4), batch_size=2, num_workers=1))
