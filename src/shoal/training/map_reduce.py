"""One round's map and reduce, in the order of `collective/tree.py`."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from shoal.collective import Mesh
from shoal.collective.algorithms.reduction_order import PartitionRange, reduce_across
from shoal.collective.transport.base import Array, Combine
from shoal.errors import InvalidArgument, Mismatch
from shoal.training.context import TaskContext, call_user
from shoal.training.state import pytree
from shoal.training.state.packing import (
    BufferPool,
    Layout,
    Packed,
    decode_layout,
    difference,
    flatten,
    layout_of,
)
from shoal.training.worker_group import WorkerGroup

OPERATIONS: dict[str, Combine] = {"sum": np.add, "min": np.minimum, "max": np.maximum}
DEFAULT_CHUNK_BYTES = 512 << 10
# Up to here, two more copies cost less than a transfer of its own.
INLINE_BYTES = 2 << 10

Mapper = Callable[[int], Any]


class MapReduce(ABC):
    """Remembers this worker's subtotals until `forget`, so a repeated round maps nothing twice."""

    def __init__(self) -> None:
        self._subtotals: dict[PartitionRange, Packed] = {}
        self._pool = BufferPool()

    def forget(self) -> None:
        self._subtotals.clear()

    def run(self, team: WorkerGroup, mapper: Mapper) -> Packed | None:
        """Map this worker's partitions, and return the total on the leader."""
        plan = team.plan
        subtotals = {span.start: self._subtotal(span, team, mapper) for span in plan.subtrees}
        if plan.steps:
            return self._across(team, subtotals)
        self.forget()  # the total is handed to `update`, which may change it
        return subtotals.get(0)

    def _subtotal(self, span: PartitionRange, team: WorkerGroup, mapper: Mapper) -> Packed:
        if (known := self._subtotals.get(span)) is not None:
            return known
        if span.stop - span.start == 1:
            result = self._keep(*self._map(span.start, team, mapper))
        else:
            left, right = span.halves()
            result = self._subtotal(left, team, mapper)
            if right.stop - right.start == 1 and right not in self._subtotals:
                layout, leaves = self._map(right.start, team, mapper)
            else:
                other = self._subtotal(right, team, mapper)
                layout, leaves = other.layout, other.leaves
            del self._subtotals[left]
            self._subtotals.pop(right, None)
            result = self._absorb(result, layout, leaves, left.start, right.start)
        self._subtotals[span] = result
        return result

    def _keep(self, layout: Layout, leaves: list[Any]) -> Packed:
        return self._pool.pack(layout, leaves)

    def _map(self, partition: int, team: WorkerGroup, mapper: Mapper) -> tuple[Layout, list[Any]]:
        team.check()
        return flatten(mapper(partition), f"the value of partition {partition}")

    @abstractmethod
    def _absorb(self, left: Packed, layout: Layout, leaves: list[Any], a: int, b: int) -> Packed:
        """Combine `left`, which may be overwritten, with a value. They start at partitions a, b."""

    @abstractmethod
    def _across(self, team: WorkerGroup, subtotals: dict[int, Packed]) -> Packed | None:
        """Finish the tree with the other workers, and leave `subtotals` as they are."""


class ElementwiseMapReduce(MapReduce):
    def __init__(self, operation: str, chunk_bytes: int | None) -> None:
        super().__init__()
        self._operation = operation
        self._combine = OPERATIONS[operation]
        self._chunk_bytes = chunk_bytes or DEFAULT_CHUNK_BYTES

    def run(self, team: WorkerGroup, mapper: Mapper) -> Packed | None:
        total = super().run(team, mapper)
        if total is not None and not team.plan.steps:
            total = total if total.is_aligned else self._pool.copy(total)
            unify_nans(*total.segments)
        return total

    def _keep(self, layout: Layout, leaves: list[Any]) -> Packed:
        return self._pool.keep(layout, leaves)  # alignment changes no bit of an elementwise result

    def _map(self, partition: int, team: WorkerGroup, mapper: Mapper) -> tuple[Layout, list[Any]]:
        layout, leaves = super()._map(partition, team, mapper)
        return _reducible(layout, self._operation), leaves

    def _absorb(self, left: Packed, layout: Layout, leaves: list[Any], a: int, b: int) -> Packed:
        views = left.leaves
        if layout is not left.layout:
            _require_alike(left.layout.signature, a, layout.signature, b)
            views = layout.views(left.buffer)  # its dicts have their keys in another order
        for view, leaf in zip(views, leaves, strict=True):
            self._combine(view, leaf, out=view)
        return left

    def _across(self, team: WorkerGroup, subtotals: dict[int, Packed]) -> Packed | None:
        mesh, plan = team.mesh, team.plan
        layout = subtotals[plan.subtrees[0].start].layout
        if layout.nbytes <= INLINE_BYTES:
            return self._across_in_messages(team, dict(subtotals))
        for left, right, keeper, giver in plan.steps:
            if keeper != mesh.rank:
                mesh.send_message(keeper, subtotals[right].layout.signature)
            elif giver != mesh.rank:
                _hear(mesh, giver, subtotals[left].layout, left, right)
            else:
                ours, theirs = subtotals[left].layout, subtotals[right].layout
                _require_alike(ours.signature, left, theirs.signature, right)
        total = self._pool.take(layout) if team.is_leader else None
        for index in range(len(layout.segments)):
            parts = {first: packed.segments[index] for first, packed in subtotals.items()}
            out = total.segments[index] if total else None
            reduce_across(mesh, plan, parts, out, self._combine, self._chunk_bytes, unify_nans)
        return total

    def _across_in_messages(self, team: WorkerGroup, values: dict[int, Packed]) -> Packed | None:
        """A small value rides with its signature, so each step of the tree is one message."""
        mesh = team.mesh
        for left, right, keeper, giver in team.plan.steps:
            if keeper != mesh.rank:
                value = values[right]
                mesh.send_message(keeper, value.layout.signature + b"\0" + value.buffer.tobytes())
                continue
            ours = values[left]
            values[left] = total = self._pool.take(ours.layout)
            if giver == mesh.rank:
                theirs = values[right]
                _require_alike(ours.layout.signature, left, theirs.layout.signature, right)
            else:
                total.buffer.data[:] = _hear(mesh, giver, ours.layout, left, right)
                theirs = total
            for a, b, out in zip(ours.segments, theirs.segments, total.segments, strict=True):
                self._combine(a, b, out=out)
        if team.is_leader:
            unify_nans(*values[0].segments)
        return values.get(0)


class CustomMapReduce(MapReduce):
    """A user's reducer. It gets whole values, whose shapes are its own business."""

    def __init__(
        self, function: Callable[[Any, Any], Any], here: Callable[[], TaskContext]
    ) -> None:
        super().__init__()
        self._function = function
        self._here = here
        self._call: Callable[..., Any] = call_user

    def run(self, team: WorkerGroup, mapper: Mapper) -> Packed | None:
        self._call = team.call
        return super().run(team, mapper)

    def _absorb(self, left: Packed, layout: Layout, leaves: list[Any], a: int, b: int) -> Packed:
        return self._reduce(left, self._pool.pack(layout, leaves))

    def _across(self, team: WorkerGroup, subtotals: dict[int, Packed]) -> Packed | None:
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


def unify_nans(*pieces: Array) -> None:
    """Which of two NaNs a vectorised sum keeps depends on where the arrays were cut."""
    for numbers in pieces:
        if numbers.dtype.kind in "fc" and numbers.size:
            reals = numbers.view(numbers.real.dtype) if numbers.dtype.kind == "c" else numbers
            if math.isnan(reals[reals.argmax()]):  # a NaN counts as the largest
                reals[np.isnan(reals)] = np.nan


def _hear(mesh: Mesh, giver: int, layout: Layout, ours: int, theirs: int) -> bytes:
    """Check the signature that a peer sends, and return the data behind it, if there is any."""
    signature, _, data = mesh.recv_message(giver).partition(b"\0")
    _require_alike(layout.signature, ours, signature, theirs)
    return data


@lru_cache(maxsize=32)
def _reducible(layout: Layout, operation: str) -> Layout:
    """Check that `operation` makes sense. A sum counts bools, as `np.sum` does."""
    if layout.skeleton == (pytree.CONSTANT, None):
        raise InvalidArgument("map returned None. It must return its partition's value.")
    for path, part in layout.parts.items():
        if part[0] == pytree.CONSTANT and part[1] is not None:
            raise InvalidArgument(
                f"reduce={operation!r} cannot combine {part[1]!r}, at value{path}: it takes "
                "numbers of up to 64 bits. Pass a function as `reduce` for anything else."
            )
    if operation == "sum" and any(leaf.dtype == bool for leaf in layout.leaves):
        return layout_of(pytree.retyped(layout.skeleton, "bool", "int64"))
    return layout


def _require_alike(ours: bytes, our_partition: int, theirs: bytes, their_partition: int) -> None:
    if ours != theirs:
        path, mine, other = difference(json.loads(ours), json.loads(theirs))
        raise Mismatch(
            f"map's values differ: value{path} is {mine} for partition {our_partition} but "
            f"{other} for partition {their_partition}. Return the same shapes and types for all."
        )
