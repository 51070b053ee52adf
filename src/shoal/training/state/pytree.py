"""Flattens nested values (pytrees) into a skeleton and a list of arrays, and rebuilds them.

A skeleton is nested tuples of plain JSON values. It is hashable, which makes it a cheap cache key,
and it can cross a network or sit in a file without pickle.
"""

import collections
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from shoal.collective import dtypes
from shoal.collective.arguments import as_array
from shoal.collective.transport.base import Array
from shoal.errors import InvalidArgument

Skeleton = tuple[Any, ...]

MAX_DEPTH = 64

# These tags are stored in checkpoints, and must not be reworded.
ARRAY, SCALAR, PYTHON, CONSTANT = "array", "scalar", "python", "constant"
_LIST, _TUPLE, _NAMED_TUPLE = "list", "tuple", "namedtuple"
_DICT, _ORDERED_DICT, _COUNTER = "dict", "OrderedDict", "Counter"  # the names of their classes

# These phrases are stored in checkpoints and compared on resuming, so they must not be reworded.
_ARRAY_PHRASE = "{dtype} of shape {shape}"
_SCALAR_PHRASE = "a {dtype} scalar"
_PYTHON_PHRASE = "a Python {kind}"
_NONE_PHRASE = "None"
_KIND_PHRASE = "a {kind}"

_PYTHON_DTYPES = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}
_MAPPINGS: dict[str, Any] = {
    _DICT: dict,
    _ORDERED_DICT: collections.OrderedDict,
    _COUNTER: lambda items: collections.Counter(dict(items)),
}
# A class cannot be sent, so a named tuple is rebuilt from the one of its name that was seen here.
_named_tuples: dict[tuple[str, tuple[str, ...]], Any] = {}


def flatten_into(value: Any, leaves: list[Any], depth: int = 0) -> Skeleton:
    """Return the skeleton of `value`, and append its arrays and numbers to `leaves`."""
    kind = type(value)
    if kind is np.ndarray:
        leaves.append(value)
        return ARRAY, _name_of(value.dtype), value.shape
    if kind in _PYTHON_DTYPES and (kind is not int or -(2**63) <= value < 2**63):
        leaves.append(value)
        return PYTHON, _PYTHON_DTYPES[kind], ()
    if isinstance(value, dict | list | tuple):
        return _flatten_container(value, leaves, depth)
    if value is None or kind is int or isinstance(value, str):
        return CONSTANT, value
    if isinstance(value, np.generic):
        leaves.append(value)
        return SCALAR, _name_of(value.dtype), ()
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ma.MaskedArray):
        return flatten_into(_as_numpy(value), leaves, depth)
    raise InvalidArgument(
        f"holds a {kind.__name__}, which shoal cannot send or save. Use arrays, numbers and "
        "strings, nested in dicts, lists and tuples"
    )


def unflatten(skeleton: Skeleton, arrays: Iterator[Array]) -> Any:
    """Rebuild the nested value that `skeleton` describes, taking its leaves from `arrays`."""
    kind = skeleton[0]
    if kind == ARRAY:
        return next(arrays)
    if kind == PYTHON:
        return next(arrays).item()
    if kind == SCALAR:
        return next(arrays)[()]
    if kind == CONSTANT:
        return skeleton[1]
    _, keys, children = skeleton
    values = [unflatten(child, arrays) for child in children]
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](zip(keys, values, strict=True))
    if kind == _NAMED_TUPLE:
        if keys not in _named_tuples:
            _named_tuples[keys] = _find_named_tuple(*keys) or collections.namedtuple(*keys)
        return _named_tuples[keys](*values)
    return values if kind == _LIST else tuple(values)


def walk(skeleton: Skeleton, path: str = "") -> Iterator[tuple[str, Skeleton]]:
    """Yield every part of a skeleton with its path, such as `['w'][0]`, parents first."""
    yield path, skeleton
    if skeleton[0] not in (ARRAY, SCALAR, PYTHON, CONSTANT):
        kind, keys, children = skeleton
        names = keys if kind in _MAPPINGS else range(len(children))
        for name, child in zip(names, children, strict=True):
            yield from walk(child, f"{path}[{name!r}]")


def retyped(skeleton: Skeleton, old: str, new: str) -> Skeleton:
    """Return the skeleton with the dtype `old` replaced by `new` throughout."""
    kind = skeleton[0]
    if kind in (ARRAY, SCALAR, PYTHON):
        return kind, new if skeleton[1] == old else skeleton[1], skeleton[2]
    if kind == CONSTANT:
        return skeleton
    return kind, skeleton[1], tuple(retyped(child, old, new) for child in skeleton[2])


def describe(part: Skeleton) -> str:
    """Return a phrase for one part of a skeleton, such as "float32 of shape (3,)"."""
    kind = part[0]
    if kind == ARRAY:
        return _ARRAY_PHRASE.format(dtype=part[1], shape=part[2])
    if kind == SCALAR:
        return _SCALAR_PHRASE.format(dtype=part[1])
    if kind == PYTHON:
        return _PYTHON_PHRASE.format(kind=part[1].rstrip("0123456789"))
    if kind == CONSTANT:
        return _NONE_PHRASE if part[1] is None else _KIND_PHRASE.format(kind=type(part[1]).__name__)
    return _KIND_PHRASE.format(kind=kind)


def _as_numpy(tensor: Any) -> Array:
    torch = sys.modules.get("torch")
    try:
        # NumPy alone refuses bfloat16 tensors, and those that require gradients, as a loss does.
        is_torch = torch is not None and isinstance(tensor, torch.Tensor)
        return as_array(tensor) if is_torch else np.asarray(tensor)
    except (InvalidArgument, TypeError, RuntimeError):
        raise InvalidArgument(
            f"holds a {type(tensor).__name__} that NumPy cannot read. Make it a dense array on "
            "the CPU"
        ) from None


def _find_named_tuple(name: str, fields: tuple[str, ...]) -> type | None:
    """Find this process's named tuple class of the given name and fields, if it has one.

    A value that another process made then gets the script's own class, with its methods.
    """
    classes: list[type] = [tuple]
    for known in classes:
        classes += type.__subclasses__(known)
    # Subclasses first, for `class Point(namedtuple("Point", "x y"))`.
    namesakes = (known for known in reversed(classes) if known.__name__ == name)
    return next((known for known in namesakes if getattr(known, "_fields", None) == fields), None)


def _flatten_container(value: Any, leaves: list[Any], depth: int) -> Skeleton:
    if depth >= MAX_DEPTH:
        raise InvalidArgument(f"is nested more than {MAX_DEPTH} deep, or contains itself")
    name = type(value).__name__
    is_mapping = isinstance(value, dict)
    items = value.values() if is_mapping else value
    children = tuple([flatten_into(item, leaves, depth + 1) for item in items])
    if is_mapping:
        return name if name in _MAPPINGS else _DICT, tuple(value), children
    if hasattr(value, "_fields"):
        _named_tuples[name, value._fields] = type(value)
        return _NAMED_TUPLE, (name, value._fields), children
    return _LIST if isinstance(value, list) else _TUPLE, None, children


@cache
def _name_of(dtype: np.dtype[Any]) -> str:
    if dtype.name not in dtypes.NAMES:  # another byte order has the same name, and is converted
        raise InvalidArgument(f"holds an array of {dtype}. Only numeric and bool arrays work")
    return dtype.name
