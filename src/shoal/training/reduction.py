"""One round's map and reduce, in the order of `collective/tree.py`."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from shoal.collective.link import Array, Combine
from shoal.collective.tree import Span, reduce_across
from shoal.errors import InvalidArgument, Mismatch
from shoal.training import nesting
from shoal.training.context import Here, call_user
from shoal.training.packing import (
    Layout,
    Packed,
    Pool,
    decode_layout,
    difference,
    flatten,
    layout_of,
)
from shoal.training.team import Team

OPERATIONS: dict[str, Combine] = {"sum": np.add, "min": np.minimum, "max": np.maximum}
DEFAULT_CHUNK_BYTES = 512 << 10

Mapper = Callable[[int], Any]


class Reduction(ABC):
    """Remembers this worker's subtotals until `forget`, so a repeated round maps nothing twice."""

    def __init__(self) -> None:
        self._subtotals: dict[Span, Packed] = {}
        self._pool = Pool()

    def forget(self) -> None:
        self._subtotals.clear()

    def run(self, team: Team, mapper: Mapper) -> Packed | None:
        """Map this worker's partitions, and return the total on the leader."""
        plan = team.plan
        subtotals = {span.start: self._subtotal(span, team, mapper) for span in plan.subtrees}
        if plan.steps:
            return self._across(team, subtotals)
        self.forget()  # the total is handed to `update`, which may change it
        return subtotals.get(0)

    def _subtotal(self, span: Span, team: Team, mapper: Mapper) -> Packed:
        if (known := self._subtotals.get(span)) is not None:
            return known
        if span.stop - span.start == 1:
            result = self._pool.pack(*self._map(span.start, team, mapper))
        else:
            left, right = span.halves()
            result = self._subtotal(left, team, mapper)
            if right.stop - right.start == 1 and right not in self._subtotals:
                layout, leaves = self._map(right.start, team, mapper)
            else:
                layout, buffer = self._subtotal(right, team, mapper)
                leaves = layout.views(buffer)
            del self._subtotals[left]
            self._subtotals.pop(right, None)
            result = self._absorb(result, layout, leaves, left.start, right.start)
        self._subtotals[span] = result
        return result

    def _map(self, partition: int, team: Team, mapper: Mapper) -> tuple[Layout, list[Any]]:
        team.check()
        return flatten(mapper(partition), f"the value of partition {partition}")

    @abstractmethod
    def _absorb(self, left: Packed, layout: Layout, leaves: list[Any], a: int, b: int) -> Packed:
        """Combine `left`, which may be overwritten, with a value. They start at partitions a, b."""

    @abstractmethod
    def _across(self, team: Team, subtotals: dict[int, Packed]) -> Packed | None:
        """Finish the tree with the other workers, and leave `subtotals` as they are."""


class Elementwise(Reduction):
    def __init__(self, operation: str, chunk_bytes: int | None) -> None:
        super().__init__()
        self._operation = operation
        self._combine = OPERATIONS[operation]
        self._chunk_bytes = chunk_bytes or DEFAULT_CHUNK_BYTES

    def run(self, team: Team, mapper: Mapper) -> Packed | None:
        total = super().run(team, mapper)
        if total is not None:
            _unify_nans(total)
        return total

    def _map(self, partition: int, team: Team, mapper: Mapper) -> tuple[Layout, list[Any]]:
        layout, leaves = super()._map(partition, team, mapper)
        return _reducible(layout, self._operation), leaves

    def _absorb(self, left: Packed, layout: Layout, leaves: list[Any], a: int, b: int) -> Packed:
        if layout is not left.layout:
            _require_alike(left.layout.signature, a, layout.signature, b)
        for view, leaf in zip(layout.views(left.buffer), leaves, strict=True):
            self._combine(view, leaf, out=view)
        return left

    def _across(self, team: Team, subtotals: dict[int, Packed]) -> Packed | None:
        mesh, plan = team.mesh, team.plan
        for left, right, keeper, giver in plan.steps:
            theirs = (
                subtotals[right].layout.signature
                if giver == mesh.rank
                else mesh.recv_message(giver)
            )
            if keeper == mesh.rank:
                _require_alike(subtotals[left].layout.signature, left, theirs, right)
            else:
                mesh.send_message(keeper, theirs)
        layout = subtotals[plan.subtrees[0].start].layout
        total = self._pool.take(layout) if team.is_leader else None
        for dtype, start, stop in layout.segments:
            parts: dict[int, Array] = {
                first: packed.buffer[start:stop].view(dtype) for first, packed in subtotals.items()
            }
            out = total.buffer[start:stop].view(dtype) if total else None
            reduce_across(mesh, plan, parts, out, self._combine, self._chunk_bytes)
        return total


class Custom(Reduction):
    """A user's reducer. It gets whole values, whose shapes are its own business."""

    def __init__(self, function: Callable[[Any, Any], Any], here: Callable[[], Here]) -> None:
        super().__init__()
        self._function = function
        self._here = here
        self._call: Callable[..., Any] = call_user

    def run(self, team: Team, mapper: Mapper) -> Packed | None:
        self._call = team.call
        return super().run(team, mapper)

    def _absorb(self, left: Packed, layout: Layout, leaves: list[Any], a: int, b: int) -> Packed:
        return self._reduce(left, self._pool.pack(layout, leaves))

    def _across(self, team: Team, subtotals: dict[int, Packed]) -> Packed | None:
        mesh = team.mesh
        values = {start: self._pool.copy(packed) for start, packed in subtotals.items()}
        for left, right, keeper, giver in team.plan.steps:
            if giver == mesh.rank:
                value = values.pop(right)
            else:
                value = self._pool.take(decode_layout(mesh.recv_message(giver)))
                mesh.recv_into(giver, value.buffer)
            if keeper == mesh.rank:
                values[left] = self._reduce(values[left], value)
            else:
                mesh.send_message(keeper, value.layout.encoded)
                mesh.send(keeper, value.buffer)
        return values.get(0)

    def _reduce(self, left: Packed, right: Packed) -> Packed:
        operands = left.unpack(writable=True), right.unpack(writable=True)
        value = self._call(self._here(), self._function, *operands)
        return self._pool.pack(*flatten(value, "the result of the reducer"))


def _unify_nans(total: Packed) -> None:
    """Which of two NaNs a vectorised sum keeps depends on where the arrays were cut."""
    for dtype, start, stop in total.layout.segments:
        if dtype.kind in "fc" and start < stop:
            numbers = total.buffer[start:stop].view(dtype)
            reals = numbers.view(numbers.real.dtype)
            if math.isnan(reals.max()):
                reals[np.isnan(reals)] = np.nan


@lru_cache(maxsize=32)
def _reducible(layout: Layout, operation: str) -> Layout:
    """Check that `operation` makes sense. A sum counts bools, as `np.sum` does."""
    if layout.skeleton == (nesting.CONSTANT, None):
        raise InvalidArgument("map returned None. It must return its partition's value.")
    for path, part in layout.parts.items():
        if part[0] == nesting.CONSTANT and part[1] is not None:
            raise InvalidArgument(
                f"reduce={operation!r} cannot combine {part[1]!r}, at value{path}: it takes "
                "numbers of up to 64 bits. Pass a function as `reduce` for anything else."
            )
    if operation == "sum" and any(leaf.dtype == bool for leaf in layout.leaves):
        return layout_of(nesting.retyped(layout.skeleton, "bool", "int64"))
    return layout


def _require_alike(ours: bytes, our_partition: int, theirs: bytes, their_partition: int) -> None:
    if ours != theirs:
        path, mine, other = difference(json.loads(ours), json.loads(theirs))
        raise Mismatch(
            f"map's values differ: value{path} is {mine} for partition {our_partition} but "
            f"{other} for partition {their_partition}. Return the same shapes and types for all."
        )
