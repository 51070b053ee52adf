"""A script that resumes `train` from a checkpoint of 3 steps, and checks what was restored."""

import sys
from collections import Counter, OrderedDict, deque
from copy import deepcopy

import numpy as np
import torch
from safetensors.numpy import load_file

from shoal.torch import train


class Stateful:
    def __init__(self, value):
        self.value = value

    def __repr__(self):
        return f"Stateful({self.value})"

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def extras(n):
    """One value for each tag of the format, all following from `n`. The checkpoint's is 3."""
    grid = torch.arange(6.0).reshape(2, 3) * n
    return {
        "local": len,
        "numpy": np.arange(3) * n,
        "dtype": torch.float16 if n else torch.float32,
        "set": {n},
        "deque": deque([n, n + 1], maxlen=n + 2),
        "object": Stateful(n),
        "sparse": grid.to_sparse(),
        "bfloat16": grid.bfloat16(),
        "permuted": (torch.arange(8.0).reshape(1, 2, 2, 2) * n).permute(0, 3, 1, 2),
        "containers": (Counter(a=n), OrderedDict(b=[n, None, "text"])),
    }


class Training:
    """A model with buffers, and Adam, which also holds a parameter from outside the model."""

    def __init__(self, n, *, has_scheduler):
        self.model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        self.scale = torch.nn.Parameter(torch.ones(1))
        self.optimizer = torch.optim.Adam([*self.model.parameters(), self.scale], lr=0.5)
        self.scheduler, self.reports, self.restored = None, [], None
        if has_scheduler:
            self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, gamma=0.5)
            self.scheduler.extras = extras(n)

    def run(self, directory, steps):
        return train(
            self.model,
            self.optimizer,
            scheduler=self.scheduler,
            partitions=2,
            seed=7,
            steps=steps,
            checkpoint=directory,
            load=lambda partition: torch.randn(4, 2),
            loss=lambda model, data, step: (model(data) * self.scale - data).square().mean(),
            on_step=self.on_step,
        )

    def on_step(self, report):
        if self.restored is None:  # the first call after resuming comes before any new step
            model = self.model.state_dict() | {"the optimizer's parameter 4": self.scale.data}
            self.restored = deepcopy((model, self.optimizer.state_dict()["state"]))
        self.reports.append((report.step, report.loss, report.grad_norm, dict(report.memory)))
        report.memory["step"] = report.step


def main(has_scheduler):
    stored = {path: array.tolist() for path, array in load_file("call-0.safetensors").items()}
    training = Training(0, has_scheduler=has_scheduler)
    assert training.run(".", steps=4).steps == 4

    model, moments = training.restored
    for name, tensor in model.items():
        assert tensor.tolist() == stored[f"state['model'][{name!r}]"], name
    for number in range(5):
        for key in ("step", "exp_avg", "exp_avg_sq"):
            path = f"state['optimizer']['state'][{number}][{key!r}]"
            assert moments[number][key].tolist() == stored[path], path

    loss, norm = stored["state['last']['loss']"], stored["state['last']['grad_norm']"]
    last_stored, _ = training.reports
    assert last_stored == (2, loss, norm, {"step": 1}), last_stored

    if has_scheduler:
        assert (training.scheduler.last_epoch, training.scheduler.get_last_lr()) == (4, [0.5**5])
        restored, expected = training.scheduler.extras, extras(3)
        # The text shows every type and dtype, which equality would not.
        assert repr(restored) == repr(expected), restored
        assert restored["permuted"].stride() == expected["permuted"].stride()


if __name__ == "__main__":
    main(has_scheduler="--scheduler" in sys.argv)
