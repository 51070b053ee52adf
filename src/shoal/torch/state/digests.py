"""Hashes of a state's parts and of a batch, by which workers find out that they differ."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from shoal.torch.state.state_dict import to_plain
from shoal.training.state.pytree import MAX_DEPTH


def digests_by_path(value: Any, path: str = "") -> dict[str, str]:
    """Return a hash of each part of a plain value, by its path, whatever the order of keys."""
    if isinstance(value, dict) and value:
        found: dict[str, str] = {}
        for key, item in value.items():
            found |= digests_by_path(item, f"{path}[{key!r}]")
        return found
    return {path: digest_of(value)}


def digest_of(value: Any) -> str:
    """Return one hash of a value's tensors, arrays, numbers and strings. The rest is skipped."""
    hasher = xxhash.xxh3_64()
    _feed(hasher, value, 0)
    return hasher.hexdigest()


def _feed(hasher: xxhash.xxh3_64, value: Any, depth: int) -> None:
    if isinstance(value, torch.Tensor) and not (value.is_nested or value.is_quantized):
        value = to_plain(value, "a tensor")
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        hasher.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    elif value is None or isinstance(value, int | float | complex | str | bytes):
        hasher.update(ascii(value).encode())
    elif depth < MAX_DEPTH:
        if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
            value = [getattr(value, field.name) for field in dataclasses.fields(value)]
        if isinstance(value, Mapping):
            value = [value[key] for key in sorted(value, key=repr)]
        for item in value if isinstance(value, list | tuple) else ():
            hasher.update(b",")
            _feed(hasher, item, depth + 1)
