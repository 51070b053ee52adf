"""Packs a nested value into one flat buffer, with the same layout in every process.

One buffer takes one transfer. Packing also keeps results bitwise reproducible: math libraries can
round differently for another memory order or alignment, so user functions only see packed values.
"""

import json
import math
import sys
import weakref
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from shoal.collective.dtypes import dtype_named
from shoal.collective.transport.base import Array
from shoal.errors import InvalidArgument
from shoal.training.state import pytree
from shoal.training.state.pytree import Skeleton

_ALIGNMENT = 64
_POOL_SIZE = 32
ZERO_COPY_BYTES = 256 << 10  # above this size, the checks that avoid a copy pay off


class ArraySpec(NamedTuple):
    """One array of a nested value: its path, shape, dtype and byte offset in the buffer."""

    path: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int


class Layout:
    """The offsets of a nested value's arrays in a buffer. Arrays of one dtype form a segment.

    The order of a dict's keys is kept, but decides neither offsets nor the `signature`.
    """

    def __init__(self, encoded: bytes) -> None:
        self.encoded = encoded
        self.skeleton: Skeleton = _tuples(json.loads(encoded))
        self.parts = dict(pytree.walk(self.skeleton))
        stored = (pytree.ARRAY, pytree.SCALAR, pytree.PYTHON)
        found = [(part[1], path, part[2]) for path, part in self.parts.items() if part[0] in stored]
        bounds: dict[str, tuple[int, int]] = {}
        offsets, end = {}, 0
        for name, path, shape in sorted(found):
            offsets[path] = end if name in bounds else -(-end // _ALIGNMENT) * _ALIGNMENT
            end = offsets[path] + math.prod(shape) * dtype_named(name).itemsize
            bounds[name] = bounds[name][0] if name in bounds else offsets[path], end
        self.nbytes = end
        self.leaves = [
            ArraySpec(p, shape, dtype_named(name), offsets[p]) for name, p, shape in found
        ]
        self.segments = [(dtype_named(name), *span) for name, span in bounds.items()]

    @cached_property
    def descriptions(self) -> dict[str, str]:
        return {path: pytree.describe(part) for path, part in self.parts.items()}

    @cached_property
    def signature(self) -> bytes:
        """Bytes that are equal for two layouts whose values can be combined elementwise."""
        return json.dumps(self.descriptions, sort_keys=True).encode()

    def views(self, buffer: Array) -> list[Array]:
        return [np.ndarray(shape, dtype, buffer, offset) for _, shape, dtype, offset in self.leaves]


class Packed:
    """A nested value stored in one aligned buffer.

    `leaves` and `segments` are views of the buffer, cached because making a view costs more than a
    small sum. They are valid for as long as the `Packed` itself is held.
    """

    def __init__(self, layout: Layout, only_leaf: Array | None = None) -> None:
        """Allocate a buffer or, given `only_leaf`, use that array's memory, aligned or not."""
        self.layout = layout
        self.is_aligned = only_leaf is None
        if only_leaf is None:
            self._memory = np.empty(layout.nbytes + _ALIGNMENT, np.uint8)
            start = -self._memory.ctypes.data % _ALIGNMENT
            self.buffer = self._memory[start : start + layout.nbytes]
        else:
            self._memory, self.buffer = only_leaf, only_leaf.reshape(-1).view(np.uint8)
        self.leaves = layout.views(self.buffer)
        self.segments = [self.buffer[a:b].view(dtype) for dtype, a, b in layout.segments]
        self._frozen = [leaf.view() for leaf in self.leaves]
        for leaf in self._frozen:
            leaf.setflags(write=False)
        self._own_references = self._references()

    def unpack(self, *, writable: bool) -> Any:
        """Return the nested value, with arrays that are new views of the buffer."""
        views = map(np.ndarray.view, self.leaves if writable else self._frozen)
        return pytree.unflatten(self.layout.skeleton, views)

    def overwrite(self, leaves: list[Any]) -> bool:
        """Overwrite the buffer with `leaves`. Return False instead if other views of it exist.

        Leaves that are already in their place in the buffer are not copied.
        """
        for index, own in enumerate(self.leaves):
            if getattr(leaves[index], "__array_interface__", None) == own.__array_interface__:
                leaves[index] = own
        # Any other view could overlap what is written, or be changed later by whoever has it.
        if self.is_viewed():
            return False
        for own, leaf in zip(self.leaves, leaves, strict=True):
            if leaf is not own:
                own[...] = leaf
        return True

    def is_viewed(self) -> bool:
        """Return whether any array outside this object refers to its memory."""
        return self._references() > self._own_references

    def _references(self) -> int:
        return sys.getrefcount(self._memory) + sys.getrefcount(self.buffer)


class BufferPool:
    """A pool of reusable `Packed` buffers of one layout.

    A buffer is reused only when nothing refers to it any more, so user code may keep any array that
    it was given, and a checkpoint may read one in the background.
    """

    def __init__(self) -> None:
        self._layout: Layout | None = None
        self._kept: list[Packed] = []
        self._unshared = 0

    def take(self, layout: Layout) -> Packed:
        """Return an unused buffer of this layout, whose contents are arbitrary."""
        if layout is not self._layout:
            self._layout, self._kept = layout, []
        for packed in self._kept:
            if sys.getrefcount(packed) == self._unshared and not packed.is_viewed():
                return packed
        packed = Packed(layout)
        self._kept = [*self._kept[1 - _POOL_SIZE :], packed]
        self._unshared = sys.getrefcount(packed)
        return packed

    def pack(self, layout: Layout, leaves: list[Any]) -> Packed:
        packed = self.take(layout)
        for view, leaf in zip(packed.leaves, leaves, strict=True):
            view[...] = leaf
        return packed

    def pack_or_wrap(self, layout: Layout, leaves: list[Any]) -> Packed:
        """Pack a value, without a copy if it is one large array that nothing else refers to."""
        if len(leaves) == 1 and layout.nbytes > ZERO_COPY_BYTES:
            flags, probe = leaves[0].flags, [object()]
            is_fit = flags.owndata and flags.carray and leaves[0].dtype == layout.leaves[0].dtype
            del flags  # it refers to the array
            is_fit = is_fit and not weakref.getweakrefcount(leaves[0])
            if is_fit and sys.getrefcount(leaves[0]) == sys.getrefcount(probe[0]):
                return Packed(layout, leaves[0])
        return self.pack(layout, leaves)

    def copy(self, packed: Packed) -> Packed:
        duplicate = self.take(packed.layout)
        duplicate.buffer[...] = packed.buffer
        return duplicate


def flatten(value: Any, what: str) -> tuple[Layout, list[Any]]:
    """Return a nested value's layout and its leaves. `what` names the value in errors."""
    leaves: list[Any] = []
    try:
        return layout_of(pytree.flatten_into(value, leaves)), leaves
    except InvalidArgument as error:
        raise InvalidArgument(f"{what} {error}.") from None


@lru_cache(maxsize=32)
def layout_of(skeleton: Skeleton) -> Layout:
    return decode_layout(json.dumps(skeleton, default=_plain_key).encode())


decode_layout = lru_cache(maxsize=32)(Layout)


def difference(ours: dict[str, str], theirs: dict[str, str]) -> tuple[str, str, str]:
    """Return the first path at which two layouts' descriptions differ, and what each has there."""
    path = next(path for path in ours | theirs if ours.get(path) != theirs.get(path))
    return path, ours.get(path, "nothing"), theirs.get(path, "nothing")


def _plain_key(key: object) -> object:
    if isinstance(key, np.integer | np.floating | np.bool_):
        return key.item()
    raise InvalidArgument(f"has the dict key {key!r}. Keys may be strings, numbers or tuples")


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
