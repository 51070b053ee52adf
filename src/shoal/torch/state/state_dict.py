"""Converts a `state_dict` to plain values that shoal can send and checkpoint without pickle.

A dense tensor becomes an array that shares its memory. Whatever an array or a plain container
would not bring back exactly becomes a dict with a tag. Tags are part of the checkpoint format.
"""

import collections
import enum
import functools
import inspect
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from shoal.errors import CheckpointError, InvalidArgument
from shoal.training.state.packing import BufferPool, Packed, flatten
from shoal.training.state.pytree import MAX_DEPTH

_TAG = "shoal.torch"  # stored in checkpoints as the key of a tag, and must not be reworded
_NUMPY_TYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128),
}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MAPPINGS = (collections.Counter, collections.OrderedDict)
# These do not change as training goes on, so each worker keeps the ones that its script made.
_FIXED = (type, functools.partial, enum.Enum, PurePath, bytes, range, frozenset, torch.device)


class _Tag:
    """The tags that mark values of a `state_dict` which a checkpoint cannot store directly.

    They and the keys beside them are stored in checkpoints, and must not be reworded. This is not
    an enum because a state holds only plain strings.
    """

    LOCAL = "local"
    NUMPY = "numpy"
    DTYPE = "dtype"
    SET = "set"
    DEQUE = "deque"
    OBJECT = "object"
    SPARSE = "sparse"
    TENSOR = "tensor"


def to_plain(value: Any, what: str, depth: int = 0) -> Any:
    """Convert a value to arrays, scalars and plain containers. `what` names it in errors."""

    def inner(item: Any, key: Any = None) -> Any:
        return to_plain(item, what if key is None else f"{what}[{key!r}]", depth + 1)

    if depth >= MAX_DEPTH // 2:
        raise InvalidArgument(f"{what[:100]} is nested too deep, or contains itself.")
    if isinstance(value, torch.Tensor):
        return _from_tensor(value.detach().cpu(), what)
    if isinstance(value, (*_FIXED, torch.optim.Optimizer)) or inspect.isroutine(value):
        return {_TAG: _Tag.LOCAL}
    if value is None or isinstance(value, str | int | float | complex | np.generic):
        return value
    if isinstance(value, dict):
        items = {key: inner(item, key) for key, item in value.items()}
        return type(value)(items) if type(value) in _MAPPINGS else items
    if isinstance(value, list | tuple):
        return _like(value, [inner(item, index) for index, item in enumerate(value)])
    if isinstance(value, np.ndarray):
        return {_TAG: _Tag.NUMPY, "array": value}
    if isinstance(value, torch.dtype):
        return {_TAG: _Tag.DTYPE, "name": _name_of(value)}
    if isinstance(value, set):
        return {_TAG: _Tag.SET, "items": inner(sorted(value, key=repr))}
    if isinstance(value, collections.deque):
        return {_TAG: _Tag.DEQUE, "items": inner(list(value)), "most": value.maxlen}
    if is_stateful(value):
        return {_TAG: _Tag.OBJECT, "state": inner(value.state_dict())}
    raise InvalidArgument(
        f"{what} is a {type(value).__name__}, which shoal cannot send or save. Keep tensors, "
        "numbers and strings there, nested in dicts, lists and tuples."
    )


def from_plain(plain: Any, local: Any = None) -> Any:
    """Rebuild a copy of the value that `to_plain` was given.

    `local` is this worker's own version of the value, if any. It supplies devices, and the
    functions and objects that cannot be sent.
    """
    if is_tensor(plain):
        device = local.device if isinstance(local, torch.Tensor) else "cpu"
        return as_tensor(plain).to(device, copy=True)
    if isinstance(plain, list | tuple):
        ours = dict(enumerate(local)) if isinstance(local, list | tuple) else {}
        return _like(plain, [from_plain(item, ours.get(at)) for at, item in enumerate(plain)])
    if not isinstance(plain, dict):
        return plain
    match _tag_of(plain):
        case None:
            ours = local if isinstance(local, dict) else {}
            items = {key: from_plain(item, ours.get(key)) for key, item in plain.items()}
            if isinstance(local, collections.defaultdict):
                return collections.defaultdict(local.default_factory, items)
            return type(plain)(items)
        case _Tag.NUMPY:
            return plain["array"].copy()
        case _Tag.DTYPE:
            return _named(plain["name"], torch.dtype)
        case _Tag.SET:
            return set(from_plain(plain["items"]))
        case _Tag.DEQUE:
            return collections.deque(from_plain(plain["items"]), plain["most"])
        case _Tag.OBJECT if local is not None:
            local.load_state_dict(from_plain(plain["state"], local.state_dict()))
            return local
        case _Tag.LOCAL if local is not None:
            return local
    raise CheckpointError(
        "the state holds a function or an object that this worker's optimizer, scheduler or model "
        "lacks. Make it when they are constructed, and construct them as before."
    )


def as_tensor(plain: Any) -> torch.Tensor:
    """Return the CPU tensor that a result of `to_plain` stands for, sharing its memory."""
    if isinstance(plain, np.ndarray):
        return torch.from_numpy(plain)
    if plain[_TAG] == _Tag.SPARSE:
        parts = as_tensor(plain["indices"]), as_tensor(plain["values"]), plain["shape"]
        tensor = torch.sparse_coo_tensor(
            *parts, device="cpu", is_coalesced=plain["is_coalesced"], check_invariants=True
        )
        layout = _named(plain["layout"], torch.layout)
        return tensor if layout == torch.sparse_coo else tensor.to_sparse(layout=layout)
    tensor = torch.from_numpy(plain["bits"]).view(_named(plain["dtype"], torch.dtype))
    return tensor.permute(np.argsort(plain["order"]).tolist())


def pack(plain: Any, what: str) -> Packed:
    return BufferPool().pack(*flatten(plain, what))


def is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_tensor(plain: Any) -> bool:
    """Return whether a result of `to_plain` stands for a tensor."""
    return isinstance(plain, np.ndarray) or _tag_of(plain) in (_Tag.TENSOR, _Tag.SPARSE)


def _from_tensor(tensor: torch.Tensor, what: str) -> Any:
    if tensor.is_quantized or tensor.is_nested:
        raise InvalidArgument(f"{what} is quantized or nested. shoal needs an ordinary tensor.")
    if tensor.layout != torch.strided:
        listed = tensor.to_sparse()
        return {
            _TAG: _Tag.SPARSE,
            "layout": _name_of(tensor.layout),
            "shape": tuple(tensor.shape),
            "indices": _from_tensor(listed._indices(), what),
            "values": _from_tensor(listed._values(), what),
            "is_coalesced": listed.is_coalesced(),
        }
    tensor = tensor.resolve_conj().resolve_neg()
    if tensor.dtype in _NUMPY_TYPES and tensor.is_contiguous():
        return tensor.numpy()
    # Fused optimizers need their state in the parameter's memory order, such as channels last.
    order, dtype = tensor.dim_order(), _name_of(tensor.dtype)
    bits = tensor if tensor.dtype in _NUMPY_TYPES else tensor.view(_BITS[tensor.itemsize])
    return {_TAG: _Tag.TENSOR, "dtype": dtype, "order": order, "bits": bits.permute(order).numpy()}


def _tag_of(plain: Any) -> Any:
    return plain.get(_TAG) if isinstance(plain, dict) else None


def _like(sequence: Any, items: list[Any]) -> Any:
    if hasattr(sequence, "_fields"):
        return type(sequence)(*items)
    return items if isinstance(sequence, list) else tuple(items)


def _name_of(constant: torch.dtype | torch.layout) -> str:
    return str(constant).removeprefix("torch.")


def _named(name: str, kind: type) -> Any:
    if not isinstance(constant := vars(torch).get(name), kind):
        raise CheckpointError(f"the state uses torch.{name}, which this version of torch lacks.")
    return constant
