"""What a `Run` adds to the user's state: its place in the data, and the modules' modes."""

from typing import Any

import numpy as np
import torch

from shoal.torch.data.batches import Span
from shoal.torch.state.buffers import set_modes
from shoal.torch.state.entries import Entry, Export, ModuleEntry
from shoal.torch.state.listing import PROGRESS


class Progress(Entry):
    """The next step's epoch and first batch, with which modules train and which are frozen.

    No `state_dict` has the last two, and a loop that changes them would part from its joiners.
    """

    def __init__(self, entries: list[Entry]) -> None:
        super().__init__(PROGRESS)
        self.epoch = self.batch = 0
        models = [entry.module for entry in entries if isinstance(entry, ModuleEntry)]
        self._modules = [module for model in models for module in model.modules()]
        self._parameters = [parameter for model in models for parameter in model.parameters()]

    def advance_past(self, span: Span) -> None:
        self.epoch = span.epoch + span.ends_epoch
        self.batch = 0 if span.ends_epoch else span.first + span.size

    def capture(self, watched: list[torch.Tensor]) -> Export:
        place = {"epoch": self.epoch, "batch": self.batch}
        flags = {
            "training": [module.training for module in self._modules],
            "requires_grad": [parameter.requires_grad for parameter in self._parameters],
        }
        return lambda: place | {key: np.array(values, bool) for key, values in flags.items()}

    def load(self, plain: Any, written: set[int]) -> None:
        self.epoch, self.batch = plain["epoch"], plain["batch"]
        # A script may add modules without parameters, such as dropout, before it resumes.
        if len(plain["training"]) == len(self._modules):
            set_modes(zip(self._modules, plain["training"].tolist(), strict=True))
        for parameter, flag in zip(self._parameters, plain["requires_grad"].tolist(), strict=True):
            parameter.requires_grad_(flag)
