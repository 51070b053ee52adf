"""A bounded search through what a data set or a sampler refers to."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

_MOST_OBJECTS = 20_000
_MOST_ITEMS = 1000  # a longer list or dict is taken to be data
_OPAQUE = (int, float, str, bytes, torch.Tensor, np.ndarray, type, ModuleType, logging.Logger)
_METHODS = ("__getitem__", "__getitems__", "__iter__", "__call__")


def reachable(*roots: Any) -> Iterator[tuple[str, Any]]:
    """Yield the objects that the roots refer to, nearest first, each with the path to it."""
    queue = deque((str(number), root) for number, root in enumerate(roots))
    seen: set[int] = set()
    while queue and len(seen) < _MOST_OBJECTS:
        path, found = queue.popleft()
        if id(found) not in seen:
            seen.add(id(found))
            yield path, found
            parts = (part for part in _parts(found) if not isinstance(part[1], _OPAQUE))
            queue.extend((f"{path}.{name}", part) for name, part in parts)


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, list | tuple):
        return enumerate(value) if len(value) <= _MOST_ITEMS else ()
    if isinstance(value, dict):
        items = value.items() if len(value) <= _MOST_ITEMS else ()
        return [item for item in items if isinstance(item[0], str | int)]
    if isinstance(value, partial):
        return enumerate((value.func, value.args, value.keywords))
    if isinstance(value, MethodType):
        return enumerate((value.__self__, value.__func__))
    if isinstance(value, FunctionType):
        return _variables(value)
    methods = [(name, getattr(type(value), name, None)) for name in _METHODS]
    return [*getattr(value, "__dict__", {}).items(), *methods]


def _variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield the globals that a function names, other than functions, and what it closes over."""
    for name in function.__code__.co_names:
        if not isinstance(found := function.__globals__.get(name), FunctionType):
            yield name, found
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # it is not yet assigned
            continue
