"""A nested value in one flat buffer, laid out alike in every process.

One buffer is one transfer. It also keeps the bits equal: math libraries can round differently for
another memory order or alignment, so user functions only ever see values that were packed.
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
WORTH_SPARING_A_COPY = 256 << 10  # bytes


class ArraySpec(NamedTuple):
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
        """Equal for values that can be combined element by element."""
        return json.dumps(self.descriptions, sort_keys=True).encode()

    def views(self, buffer: Array) -> list[Array]:
        return [np.ndarray(shape, dtype, buffer, offset) for _, shape, dtype, offset in self.leaves]


class Packed:
    """A value in an aligned buffer. Making a view costs more than a small sum, so they are kept.

    `leaves` and `segments` are valid for as long as the `Packed` itself is held.
    """

    def __init__(self, layout: Layout, only_leaf: Array | None = None) -> None:
        """With `only_leaf` it takes that array over, and may not be aligned."""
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
        """The value, with arrays that are new views of the buffer."""
        views = map(np.ndarray.view, self.leaves if writable else self._frozen)
        return pytree.put_together(self.layout.skeleton, views)

    def absorb(self, leaves: list[Any]) -> bool:
        """Become the value with these leaves, if that is safe. Its own are not copied."""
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
        """Whether anything else refers to its memory."""
        return self._references() > self._own_references

    def _references(self) -> int:
        return sys.getrefcount(self._memory) + sys.getrefcount(self.buffer)


class BufferPool:
    """A buffer is handed out again only when nothing refers to it any more, so user code may keep
    any array that it was given, and a save may read one in the background.
    """

    def __init__(self) -> None:
        self._layout: Layout | None = None
        self._kept: list[Packed] = []
        self._unshared = 0

    def take(self, layout: Layout) -> Packed:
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

    def keep(self, layout: Layout, leaves: list[Any]) -> Packed:
        """Like `pack`, but one large array that nobody else holds is taken over as it is."""
        if len(leaves) == 1 and layout.nbytes > WORTH_SPARING_A_COPY:
            flags, probe = leaves[0].flags, [object()]
            is_fit = flags.owndata and flags.carray and leaves[0].dtype == layout.leaves[0].dtype
            del flags  # it refers to the array
            is_fit = is_fit and not weakref.getweakrefcount(leaves[0])
            if is_fit and sys.getrefcount(leaves[0]) == sys.getrefcount(probe[0]):
                return Packed(layout, leaves[0])
        return self.pack(layout, leaves)

    def copy(self, packed: Packed) -> Packed:
        twin = self.take(packed.layout)
        twin.buffer[...] = packed.buffer
        return twin


def flatten(value: Any, what: str) -> tuple[Layout, list[Any]]:
    """`what` names the value in errors."""
    leaves: list[Any] = []
    try:
        return layout_of(pytree.take_apart(value, leaves)), leaves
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


def _plain_key(key: object) -> object:
    if isinstance(key, np.integer | np.floating | np.bool_):
        return key.item()
    raise InvalidArgument(f"has the dict key {key!r}. Keys may be strings, numbers or tuples")


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
