"""Copies of batches, so that what a loop does to one does not show when it is needed again."""

import copy
from collections import UserDict
from typing import Any

import torch

_IMMUTABLE = frozenset({int, float, bool, str, bytes, type(None)})


def copy_of(batch: Any, pins: bool = False) -> Any:
    """Return a deep copy. With `pins` it is in pinned memory, which then costs no further copy."""
    kind = type(batch)
    if isinstance(batch, torch.Tensor):
        if batch.requires_grad:  # a copy would not be the leaf that gets the gradient
            return batch
        return (
            batch.pin_memory() if pins and batch.is_cpu and not batch.is_pinned() else batch.clone()
        )
    if kind is list or kind is tuple:
        return kind([item if type(item) in _IMMUTABLE else copy_of(item, pins) for item in batch])
    if kind in _IMMUTABLE:
        return batch
    if isinstance(batch, dict | UserDict):
        mapping = copy.copy(batch)
        for key, item in batch.items():
            mapping[key] = copy_of(item, pins)
        return mapping
    # `deepcopy` would copy all the storage behind a view, which may be the whole data set.
    if isinstance(batch, tuple) and hasattr(batch, "_make"):
        return batch._make(copy_of(item, pins) for item in batch)
    tensors = [item for item in getattr(batch, "__dict__", {}).values() if torch.is_tensor(item)]
    try:
        copied = copy.deepcopy(batch, {id(tensor): copy_of(tensor) for tensor in tensors})
    except TypeError:  # such as an open file
        return batch
    return copied.pin_memory() if pins and hasattr(copied, "pin_memory") else copied
