"""One iteration's map and reduce, in the fixed tree order of `reduction_order.py`."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from shoal.collective import Mesh
from shoal.collective.addition import add
from shoal.collective.algorithms.reduction_order import PartitionRange
from shoal.collective.algorithms.tree_allreduce import TreeAllreduce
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

OPERATIONS: dict[str, Combine] = {"sum": add, "min": np.minimum, "max": np.maximum}
# A value up to this size is sent inside its header: two more copies cost less than a transfer.
INLINE_BYTES = 2 << 10

Mapper = Callable[[int], Any]


class MapReduce(ABC):
    """Maps a worker's partitions, and reduces all workers' values along a fixed binary tree.

    Subtotals are kept until `clear_subtotals`, so an iteration that is repeated after a failure
    maps no partition twice.
    """

    def __init__(self) -> None:
        self._subtotals: dict[PartitionRange, Packed] = {}
        self._pool = BufferPool()

    def clear_subtotals(self) -> None:
        self._subtotals.clear()

    def run(self, group: WorkerGroup, mapper: Mapper) -> Packed | None:
        """Map this worker's partitions and reduce. Return the total on the leader, else None."""
        plan = group.plan
        subtotals = {span.start: self._subtotal(span, group, mapper) for span in plan.subtrees}
        if plan.steps:
            return self._reduce_across_workers(group, subtotals)
        self.clear_subtotals()  # the total is handed to `update`, which may change it
        return subtotals.get(0)

    def _subtotal(self, span: PartitionRange, group: WorkerGroup, mapper: Mapper) -> Packed:
        """Return the reduced value of a subtree whose partitions are all on this worker."""
        if (known := self._subtotals.get(span)) is not None:
            return known
        if span.stop - span.start == 1:
            result = self._pack(*self._map(span.start, group, mapper))
        else:
            left, right = span.halves()
            result = self._subtotal(left, group, mapper)
            if right.stop - right.start == 1 and right not in self._subtotals:
                layout, leaves = self._map(right.start, group, mapper)
            else:
                other = self._subtotal(right, group, mapper)
                layout, leaves = other.layout, other.leaves
            del self._subtotals[left]
            self._subtotals.pop(right, None)
            result = self._combine_into(result, layout, leaves, left.start, right.start)
        self._subtotals[span] = result
        return result

    def _pack(self, layout: Layout, leaves: list[Any]) -> Packed:
        return self._pool.pack(layout, leaves)

    def _map(self, partition: int, group: WorkerGroup, mapper: Mapper) -> tuple[Layout, list[Any]]:
        group.check()
        return flatten(mapper(partition), f"the value of partition {partition}")

    @abstractmethod
    def _combine_into(
        self, left: Packed, layout: Layout, leaves: list[Any], a: int, b: int
    ) -> Packed:
        """Combine `left`, which may be overwritten, with the value in `layout` and `leaves`.

        `a` and `b` are the first partitions of the two operands, for error messages.
        """

    @abstractmethod
    def _reduce_across_workers(
        self, group: WorkerGroup, subtotals: dict[int, Packed]
    ) -> Packed | None:
        """Reduce the workers' subtotals to the leader's total, leaving `subtotals` unchanged."""


class ElementwiseMapReduce(MapReduce):
    """A map and reduce with a built-in elementwise operation: sum, min or max."""

    def __init__(self, operation: str, chunk_bytes: int | None) -> None:
        super().__init__()
        self._operation = operation
        self._combine = OPERATIONS[operation]
        self._chunk_bytes = chunk_bytes
        self._group: WorkerGroup | None = None

    def run(self, group: WorkerGroup, mapper: Mapper) -> Packed | None:
        total = super().run(group, mapper)
        if total is not None and not group.plan.steps:
            total = total if total.is_aligned else self._pool.copy(total)
            unify_nans(*total.segments)
        return total

    def _pack(self, layout: Layout, leaves: list[Any]) -> Packed:
        return self._pool.pack_or_wrap(
            layout, leaves
        )  # alignment cannot affect an elementwise result

    def _map(self, partition: int, group: WorkerGroup, mapper: Mapper) -> tuple[Layout, list[Any]]:
        layout, leaves = super()._map(partition, group, mapper)
        return _reducible(layout, self._operation), leaves

    def _combine_into(
        self, left: Packed, layout: Layout, leaves: list[Any], a: int, b: int
    ) -> Packed:
        views = left.leaves
        if layout is not left.layout:
            _require_same_signature(left.layout.signature, a, layout.signature, b)
            views = layout.views(left.buffer)  # its dicts have their keys in another order
        for view, leaf in zip(views, leaves, strict=True):
            self._combine(view, leaf, out=view)
        return left

    def _reduce_across_workers(
        self, group: WorkerGroup, subtotals: dict[int, Packed]
    ) -> Packed | None:
        mesh, plan = group.mesh, group.plan
        layout = subtotals[plan.subtrees[0].start].layout
        if layout.nbytes <= INLINE_BYTES:
            return self._reduce_in_messages(group, dict(subtotals))
        for left, right, receiver, sender in plan.steps:
            if receiver != mesh.rank:
                mesh.send_message(receiver, subtotals[right].layout.signature)
            elif sender != mesh.rank:
                _receive_checked(mesh, sender, subtotals[left].layout, left, right)
            else:
                ours, theirs = subtotals[left].layout, subtotals[right].layout
                _require_same_signature(ours.signature, left, theirs.signature, right)
        if group is not self._group:
            ranks = sorted(set(group.owners))  # the others do not know the layout
            self._group, self._root = group, ranks.index(group.leader)
            places = {rank: place for place, rank in enumerate(ranks)}
            self._tree = TreeAllreduce(mesh.subset(ranks), [places[rank] for rank in group.owners])
        total = self._pool.take(layout)
        for index, out in enumerate(total.segments):
            parts = {first: packed.segments[index] for first, packed in subtotals.items()}
            self._tree.run(
                parts,
                out,
                self._combine,
                unify_nans,
                root=self._root,
                chunk_bytes=self._chunk_bytes,
            )
        return total if group.is_leader else None

    def _reduce_in_messages(self, group: WorkerGroup, values: dict[int, Packed]) -> Packed | None:
        """Reduce small values, each sent with its signature in one message for each tree step."""
        mesh = group.mesh
        for left, right, receiver, sender in group.plan.steps:
            if receiver != mesh.rank:
                value = values[right]
                mesh.send_message(receiver, value.layout.signature + b"\0" + value.buffer.tobytes())
                continue
            ours = values[left]
            values[left] = total = self._pool.take(ours.layout)
            if sender == mesh.rank:
                theirs = values[right]
                _require_same_signature(ours.layout.signature, left, theirs.layout.signature, right)
            else:
                total.buffer.data[:] = _receive_checked(mesh, sender, ours.layout, left, right)
                theirs = total
            for a, b, out in zip(ours.segments, theirs.segments, total.segments, strict=True):
                self._combine(a, b, out=out)
        if group.is_leader:
            unify_nans(*values[0].segments)
        return values.get(0)


class CustomMapReduce(MapReduce):
    """A map and reduce with the user's own reducer, which gets whole values of any shape."""

    def __init__(
        self, function: Callable[[Any, Any], Any], context: Callable[[], TaskContext]
    ) -> None:
        super().__init__()
        self._function = function
        self._context = context
        self._call: Callable[..., Any] = call_user

    def run(self, group: WorkerGroup, mapper: Mapper) -> Packed | None:
        self._call = group.watchdog.call
        return super().run(group, mapper)

    def _combine_into(
        self, left: Packed, layout: Layout, leaves: list[Any], a: int, b: int
    ) -> Packed:
        return self._reduce(left, self._pool.pack(layout, leaves))

    def _reduce_across_workers(
        self, group: WorkerGroup, subtotals: dict[int, Packed]
    ) -> Packed | None:
        mesh = group.mesh
        values = {start: self._pool.copy(packed) for start, packed in subtotals.items()}
        for left, right, receiver, sender in group.plan.steps:
            if sender == mesh.rank:
                value = values.pop(right)
            else:
                value = self._pool.take(decode_layout(mesh.recv_message(sender)))
                mesh.recv_into(sender, value.buffer)
            if receiver == mesh.rank:
                values[left] = self._reduce(values[left], value)
            else:
                mesh.send_message(receiver, value.layout.encoded)
                mesh.send(receiver, value.buffer)
        return values.get(0)

    def _reduce(self, left: Packed, right: Packed) -> Packed:
        operands = left.unpack(writable=True), right.unpack(writable=True)
        value = self._call(self._context(), self._function, *operands)
        return self._pool.pack(*flatten(value, "the result of the reducer"))


def unify_nans(*pieces: Array) -> None:
    """Replace every NaN, in place, with the one canonical NaN.

    Which of two NaNs a vectorised sum keeps depends on how the arrays were chunked.
    """
    for numbers in pieces:
        if numbers.dtype.kind in "fc" and numbers.size:
            reals = numbers.view(numbers.real.dtype) if numbers.dtype.kind == "c" else numbers
            if math.isnan(reals[reals.argmax()]):  # a NaN counts as the largest
                reals[np.isnan(reals)] = np.nan


def _receive_checked(mesh: Mesh, sender: int, layout: Layout, ours: int, theirs: int) -> bytes:
    """Receive a peer's message, check its layout signature, and return any data that follows."""
    signature, _, data = mesh.recv_message(sender).partition(b"\0")
    _require_same_signature(layout.signature, ours, signature, theirs)
    return data


@lru_cache(maxsize=32)
def _reducible(layout: Layout, operation: str) -> Layout:
    """Return the layout in which to reduce a value, or raise if `operation` cannot combine it.

    A sum counts bools as integers, as `np.sum` does.
    """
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


def _require_same_signature(
    ours: bytes, our_partition: int, theirs: bytes, their_partition: int
) -> None:
    if ours != theirs:
        path, mine, other = difference(json.loads(ours), json.loads(theirs))
        raise Mismatch(
            f"map's values differ: value{path} is {mine} for partition {our_partition} but "
            f"{other} for partition {their_partition}. Return the same shapes and types for all."
        )
