"""A nested value in one flat buffer, laid out alike in every process.

One buffer is one transfer. It also keeps the bits equal: math libraries can round differently for
another memory order or alignment, so user functions only ever see values that were packed.
"""

import json
import math
import sys
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from shoal.collective.dtypes import dtype_named
from shoal.collective.link import Array
from shoal.errors import InvalidArgument
from shoal.training import nesting
from shoal.training.nesting import Skeleton

_ALIGNMENT = 64
_POOL_SIZE = 32


class Leaf(NamedTuple):
    path: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int


class Layout:
    """Where each array of a value lies. Arrays of one type adjoin, and form a segment.

    The order of a dict's keys is kept, but decides neither offsets nor the `signature`.
    """

    def __init__(self, encoded: bytes) -> None:
        self.encoded = encoded
        self.skeleton: Skeleton = _tuples(json.loads(encoded))
        self.parts = dict(nesting.walk(self.skeleton))
        stored = (nesting.ARRAY, nesting.SCALAR, nesting.PYTHON)
        found = [(part[1], path, part[2]) for path, part in self.parts.items() if part[0] in stored]
        bounds: dict[str, tuple[int, int]] = {}
        offsets, end = {}, 0
        for name, path, shape in sorted(found):
            offsets[path] = end if name in bounds else -(-end // _ALIGNMENT) * _ALIGNMENT
            end = offsets[path] + math.prod(shape) * dtype_named(name).itemsize
            bounds[name] = bounds[name][0] if name in bounds else offsets[path], end
        self.nbytes = end
        self.leaves = [Leaf(p, shape, dtype_named(name), offsets[p]) for name, p, shape in found]
        self.segments = [(dtype_named(name), *span) for name, span in bounds.items()]

    @cached_property
    def descriptions(self) -> dict[str, str]:
        return {path: nesting.describe(part) for path, part in self.parts.items()}

    @cached_property
    def signature(self) -> bytes:
        """Equal for values that can be combined element by element."""
        return json.dumps(self.descriptions, sort_keys=True).encode()

    def views(self, buffer: Array) -> list[Array]:
        return [np.ndarray(shape, dtype, buffer, offset) for _, shape, dtype, offset in self.leaves]


class Packed(NamedTuple):
    layout: Layout
    buffer: Array

    def unpack(self, *, writable: bool) -> Any:
        """The value, with arrays that are views of the buffer."""
        buffer = self.buffer
        if not writable:
            buffer = buffer.view()
            buffer.setflags(write=False)
        return nesting.put_together(self.layout.skeleton, iter(self.layout.views(buffer)))


class Pool:
    """Aligned buffers. One is handed out again only when nothing refers to it any more, so user
    code may keep any array that it was given, and a save may read one in the background.
    """

    def __init__(self) -> None:
        self._nbytes = -1
        self._blocks: list[tuple[Array, int]] = []
        self._unshared = 0

    def take(self, layout: Layout) -> Packed:
        nbytes = layout.nbytes
        if nbytes != self._nbytes:
            self._nbytes, self._blocks = nbytes, []
        for block in self._blocks:
            if sys.getrefcount(block[0]) == self._unshared:
                break
        else:
            block = _allocate(nbytes)
            self._unshared = sys.getrefcount(block[0])
            self._blocks = [*self._blocks[1 - _POOL_SIZE :], block]
        return Packed(layout, block[0][block[1] : block[1] + nbytes])

    def pack(self, layout: Layout, leaves: list[Any]) -> Packed:
        packed = self.take(layout)
        for view, leaf in zip(layout.views(packed.buffer), leaves, strict=True):
            view[...] = leaf
        return packed

    def copy(self, packed: Packed) -> Packed:
        twin = self.take(packed.layout)
        twin.buffer[:] = packed.buffer
        return twin


def flatten(value: Any, what: str) -> tuple[Layout, list[Any]]:
    """`what` names the value in errors."""
    leaves: list[Any] = []
    try:
        return layout_of(nesting.take_apart(value, leaves)), leaves
    except InvalidArgument as error:
        raise InvalidArgument(f"{what} {error}.") from None


@lru_cache(maxsize=32)
def layout_of(skeleton: Skeleton) -> Layout:
    return decode_layout(json.dumps(skeleton, default=_plain_key).encode())


decode_layout = lru_cache(maxsize=32)(Layout)


def difference(ours: dict[str, str], theirs: dict[str, str]) -> tuple[str, str, str]:
    """The first path at which two layouts' descriptions differ, and what each has there."""
    path = next(path for path in ours | theirs if ours.get(path) != theirs.get(path))
    return path, ours.get(path, "nothing"), theirs.get(path, "nothing")


def _allocate(nbytes: int) -> tuple[Array, int]:
    memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
    return memory, -memory.ctypes.data % _ALIGNMENT


def _plain_key(key: object) -> object:
    if isinstance(key, np.integer | np.floating | np.bool_):
        return key.item()
    raise InvalidArgument(f"has the dict key {key!r}. Keys may be strings, numbers or tuples")


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
