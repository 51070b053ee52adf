"""A `shoal.torch.Run` script with one loop for each epoch: `python uneven_loop.py SETTINGS_JSON`.

It has a step of one batch, one that is never iterated, and a pass that makes no gradient.
"""

import json
import sys
import time
from pathlib import Path

import torch
from torch import nn

import shoal.torch

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from support import trainer
from support.torch_trainer import digest

EPOCHS = 3


def run(settings):
    """Train, and return what must be equal in all workers."""
    torch.manual_seed(0)
    batches = list(torch.randint(20, (7, 5)))
    model = nn.Sequential(nn.Embedding(20, 4, sparse=True), nn.Dropout(0.2), nn.Linear(4, 1))
    optimizer = torch.optim.Adagrad(model.parameters(), 0.1)
    history = []
    state = {"model": model, "optimizer": optimizer, "history": history}
    with shoal.torch.Run(state, partitions=2, **settings.get("options", {})) as training:
        for epoch in range(EPOCHS):
            for step in training.steps(batches, epochs=1):
                if step.number == 1:
                    continue
                for tokens in step:
                    trainer.fault_point("batch", step=step.number)
                    time.sleep(settings.get("pause", 0))
                    loss = model(tokens).square().mean()
                    if step.number != 2:
                        loss.backward()
                    step.log(loss=loss)
                optimizer.step()
                history.append((step.number, step.epoch, step.metrics["loss"]))
                if step.number == 5:
                    break
            trainer.fault_point("between", epoch=epoch)
            model[2].bias.data.add_(torch.randn(1))
            history.append(float(sum(training.map(lambda x: model(x).sum(), batches))))
    return json.loads(json.dumps({"history": history, "digest": digest(model, optimizer)}))


if __name__ == "__main__":
    trainer.SETTINGS.update(json.loads(sys.argv[1]))
    trainer.record("result", outcome=run(trainer.SETTINGS))
