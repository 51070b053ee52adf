"""A sum of gradients in one flat buffer of host memory, the form in which workers send it."""

import math
from typing import Any

import numpy as np
import torch
from torch import nn

from shoal.torch.trainer.train_state import TrainState
from shoal.training.state.packing import Layout, Packed, flatten

_WIDE = (torch.float64, torch.complex64, torch.complex128)


def summed_as(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which to sum gradients: at least float32, or small terms are lost."""
    return dtype if dtype in _WIDE else torch.float32


def layout_for(train_state: TrainState) -> Layout:
    """Return the buffer layout of a gradient sum: gradients, loss, and counts of their use."""
    parameters, sparse = train_state.trained, _may_be_sparse(train_state)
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
    """A sum of partitions' gradients, viewed as tensors that are shaped like the parameters."""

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
        """Record that a partition gave parameter `index` a gradient, and which rows if sparse."""
        if index in self.rows and gradient.is_sparse:
            self.rows[index][0] += 1
            self.rows[index][1 + gradient._indices()[0].numpy()] += 1
        else:
            self.dense[index] += 1

    def used(self) -> list[int]:
        """Return the indices of the parameters that got a gradient from any partition."""
        return [index for index, count in enumerate(self.dense) if count or self._has_rows(index)]

    def norm(self) -> float:
        flats = (torch.from_numpy(self._flat[index]) for index in self.used())
        return math.hypot(*(float(torch.linalg.vector_norm(flat)) for flat in flats))

    def set_grads(self, scale: float) -> None:
        """Set each parameter's `grad` to its sum times `scale`.

        A parameter that no partition used gets none, so that optimizers skip it.
        """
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


def _may_be_sparse(train_state: TrainState) -> set[torch.Tensor]:
    """Return the parameters whose gradients may stay sparse. All others are made dense."""
    if isinstance(train_state.optimizer, torch.optim.SparseAdam):
        return set(train_state.trained)
    tables = (
        m for m in train_state.model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)
    )
    return {table.weight for table in tables if table.sparse}


def _blank(length: int, dtype: torch.dtype) -> Any:
    return torch.zeros((), dtype=dtype, device="cpu").expand(length).numpy()
