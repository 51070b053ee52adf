"""A Lightning script of six steps, which gets past the third only by resuming from a checkpoint."""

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
        print(f"rank {self.global_rank} of {self.trainer.world_size} from step {self.global_step}")

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def on_train_batch_end(self, *_):
        if self.global_step == 3:
            # Lightning's handler saves collectively, and deadlocks if a rank is in another
            # collective. So every rank waits here for the signal, and then to be killed.
            Path(f"training-{self.global_rank}").touch()
            time.sleep(600)


if __name__ == "__main__":
    nodes = int(os.environ["SLURM_NNODES"])
    trainer = lightning.Trainer(
        accelerator="cpu",
        num_nodes=nodes,
        strategy="ddp" if nodes > 1 else "auto",
        max_steps=6,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    # The loader's process has no handler for SIGUSR1, so that signal must reach only the task.
    trainer.fit(Model(), DataLoader(torch.ones(100, 4), batch_size=2, num_workers=1))
