"""A script that prints, as JSON, the bits of the state with which a run of `train` ends.

Its results come from single additions, multiplications and divisions, so they are the same on any
processor. They depend on the seeds, the order of the sum, and whose buffers are kept.
"""

import json
import random

import numpy as np
import torch
from torch import nn

from shoal.torch import train


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain = nn.Parameter(torch.rand(5))
        self.narrow = nn.Parameter(torch.rand(4).bfloat16())
        self.complex = nn.Parameter(torch.view_as_complex(torch.rand(2, 2)))
        self.image = nn.Parameter(torch.rand(1, 2, 2, 2).to(memory_format=torch.channels_last))
        self.seldom = nn.Parameter(torch.rand(2))
        self.table = nn.Embedding.from_pretrained(torch.rand(9, 1), freeze=False, sparse=True)
        self.register_buffer("level", torch.rand(()))


def loss(model, data, step):
    partition, factor = data
    model.level.mul_(0.5).add_(torch.rand(()))
    factor = factor * model.level * (random.random() + np.random.rand())
    parts = [model.plain, model.narrow.float(), torch.view_as_real(model.complex), model.image]
    parts.append(model.table(torch.tensor([(partition + step) % 9])))
    parts += [model.seldom] if (partition, step % 2) == (5, 1) else []
    return sum((part * (part.detach() * torch.rand(part.shape) * factor)).sum() for part in parts)


def on_step(report):
    report.memory["draws"] = draws[:] = [*report.memory.get("draws", []), random.random()]
    return report.step == 4


torch.manual_seed(0)
model, draws = Model(), []
optimizer = torch.optim.SGD(model.parameters(), lr=0.25)  # a power of 2, which rounds nothing
optimizer.register_step_post_hook(lambda *_: model.plain.data.add_(torch.rand(5)))
result = train(
    model,
    optimizer,
    partitions=7,
    steps=9,
    seed=3,
    load=lambda partition: (partition, torch.rand(())),
    loss=loss,
    on_step=on_step,
)
bits = {
    name: bytes(tensor.flatten().view(torch.uint8).tolist()).hex()
    for name, tensor in model.state_dict().items()
}
print(json.dumps({"steps": result.steps, "draws": draws, "bits": bits}, indent=1))
