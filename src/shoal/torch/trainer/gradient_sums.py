"""A sum of gradients in one flat buffer of host memory, which is what crosses the wire."""

import math
from typing import Any

import numpy as np
import torch
from torch import nn

from shoal.torch.trainer.train_state import TrainState
from shoal.training.state.packing import Layout, Packed, flatten

_WIDE = (torch.float64, torch.complex64, torch.complex128)


def summed_as(dtype: torch.dtype) -> torch.dtype:
    """A sum in 16 bits would lose its small terms."""
    return dtype if dtype in _WIDE else torch.float32


def layout_for(learner: TrainState) -> Layout:
    parameters, sparse = learner.trained, _may_be_sparse(learner)
    value = {
        "gradients": [_blank(p.numel(), summed_as(p.dtype)) for p in parameters],
        "loss": _blank(1, torch.float64),
        "dense": _blank(len(parameters), torch.int32),
        # The first count is of sparse gradients, empty ones included. The rows follow it.
        "rows": {
            i: _blank(1 + len(p), torch.int32) for i, p in enumerate(parameters) if p in sparse
        },
    }
    return flatten(value, "the gradients")[0]


class GradientSum:
    """A subtotal or the total, seen as tensors that are shaped like the parameters."""

    def __init__(self, packed: Packed, strides: list[tuple[int, ...]], like: list[Any]) -> None:
        self.packed = packed
        self._strides, self._parameters = strides, like
        parts = packed.unpack(writable=True)
        self._flat: list[Any] = parts["gradients"]
        self.loss: Any = parts["loss"]
        # How many partitions gave each parameter a dense gradient, and each row a sparse one.
        self.dense: Any = parts["dense"]
        self.rows: dict[int, Any] = parts["rows"]

    def gradient(self, index: int) -> torch.Tensor:
        shape = self._parameters[index].shape
        return torch.from_numpy(self._flat[index]).as_strided(shape, self._strides[index])

    def count(self, index: int, gradient: torch.Tensor) -> None:
        if index in self.rows and gradient.is_sparse:
            self.rows[index][0] += 1
            self.rows[index][1 + gradient._indices()[0].numpy()] += 1
        else:
            self.dense[index] += 1

    def used(self) -> list[int]:
        return [index for index, count in enumerate(self.dense) if count or self._has_rows(index)]

    def norm(self) -> float:
        flats = (torch.from_numpy(self._flat[index]) for index in self.used())
        return math.hypot(*(float(torch.linalg.vector_norm(flat)) for flat in flats))

    def hand_over(self, scale: float) -> None:
        """Set `grad`, except where no partition used a parameter: optimizers skip those."""
        for index in self.used():
            parameter, gradient = self._parameters[index], self.gradient(index)
            if scale != 1:
                gradient.mul_(scale)
            if not self.dense[index]:
                rows = torch.from_numpy(np.flatnonzero(self.rows[index][1:]))
                parts = rows[None], gradient[rows], gradient.shape
                gradient = torch.sparse_coo_tensor(
                    *parts, device="cpu", is_coalesced=True, check_invariants=False
                )
            parameter.grad = gradient.to(parameter.device, parameter.dtype)

    def _has_rows(self, index: int) -> bool:
        return index in self.rows and bool(self.rows[index][0])


def _may_be_sparse(learner: TrainState) -> set[torch.Tensor]:
    """A sparse gradient for any other parameter is handed to the optimizer as a dense one."""
    if isinstance(learner.optimizer, torch.optim.SparseAdam):
        return set(learner.trained)
    tables = (m for m in learner.model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return {table.weight for table in tables if table.sparse}


def _blank(length: int, dtype: torch.dtype) -> Any:
    return torch.zeros((), dtype=dtype, device="cpu").expand(length).numpy()
