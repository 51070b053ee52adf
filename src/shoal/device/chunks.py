"""Splitting a collective on a GPU array into chunks, each of which is one call on the host."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from shoal.collective.algorithms.large_messages import split_point
from shoal.collective.transport.base import Array
from shoal.device.consistency_check import check_consistency
from shoal.device.memory import Bytes, Native
from shoal.device.pipeline import ChunkCopy, Pipeline


@dataclass(frozen=True, slots=True)
class ChunkedCall:
    """One collective call on a validated array, run in chunks through the communicator `host`.

    `options` are the host method's `op` and `root`. An array that fits one chunk makes exactly the
    call that a host array would.
    """

    host: Any
    pipeline: Pipeline
    chunk_bytes: int
    name: str
    options: dict[str, Any]
    array: Native
    dtype: np.dtype[Any]
    writes: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    @property
    def fits_one_chunk(self) -> bool:
        """Whether the call fits one chunk.

        `allgatherv` never does, because a rank cannot tell how much the others have.
        """
        copies: int = self.host.size if self.name == "allgather" else 1
        nbytes = math.prod(self.shape) * self.dtype.itemsize * copies
        return self.name != "allgatherv" and nbytes <= self.chunk_bytes

    def in_place(self) -> None:
        """Run allreduce, reduce or broadcast, which write their result into the array."""
        device = self.pipeline.device
        packed = device.contiguous(self.array)
        data = device.bytes_of(packed)
        reads = self.name != "broadcast" or not self.writes
        shape = self.shape if self.fits_one_chunk else (-1,)

        def step(piece: Bytes) -> ChunkCopy:
            whole = [(0, piece)]
            return ChunkCopy(len(piece), whole if reads else [], whole if self.writes else [])

        def exchange(chunk: Array) -> Array:
            self._on_host(chunk, shape)
            return chunk

        if self.fits_one_chunk:
            self.pipeline.run([step(data)], exchange)
        else:
            self._check_consistency()
            width = self._piece_bytes(1)
            starts = range(0, len(data), width)
            self.pipeline.run((step(data[at : at + width]) for at in starts), exchange)
        if self.writes and packed is not self.array:
            device.assign(self.array, packed)

    def allgather(self) -> Native:
        size = self.host.size
        if self.fits_one_chunk:
            return self._in_one_chunk((size, *self.shape))
        self._check_consistency()
        out, joined = self._new((size, *self.shape))
        self._gather(joined, [len(joined) // size] * size, lambda a: self._on_host(a, (-1,)))
        return out

    def allgatherv(self) -> tuple[Native, list[int]]:
        lengths = self._check_consistency()
        out, joined = self._new((sum(lengths), *self.shape[1:]))
        sizes = [rows * self._row_bytes() for rows in lengths]
        self._gather(joined, sizes, lambda a: self._on_host(a, (-1,))[0])
        return out, lengths

    def reduce_scatter(self) -> Native:
        size, rank = self.host.size, self.host.rank
        bounds = [split_point(self.shape[0], size, part) for part in range(size + 1)]
        shape = (bounds[rank + 1] - bounds[rank], *self.shape[1:])
        if self.fits_one_chunk:
            return self._in_one_chunk(shape)
        self._check_consistency()
        out, mine = self._new(shape)
        data, row, width = self._source(), self._row_bytes(), self._piece_bytes(size)
        parts = [data[start * row : stop * row] for start, stop in pairwise(bounds)]

        def step(at: int) -> ChunkCopy:
            # A piece of every part, each padded to that of the first, which is the longest.
            pieces = [part[at : at + width] for part in parts]
            stride = len(pieces[0])
            sources = [(i * stride, piece) for i, piece in enumerate(pieces)]
            return ChunkCopy(stride * size, sources, [(0, mine[at : at + width])])

        steps = map(step, range(0, len(parts[0]), width))
        self.pipeline.run(steps, lambda chunk: self._on_host(chunk, (size, -1)))
        return out

    def _in_one_chunk(self, shape: tuple[int, ...]) -> Native:
        data = self._source()
        out, target = self._new(shape)
        step = ChunkCopy(len(data), [(0, data)], [(0, target)])
        self.pipeline.run([step], lambda chunk: self._on_host(chunk, self.shape))
        return out

    def _gather(self, joined: Bytes, sizes: list[int], exchange: Callable[[Array], Array]) -> None:
        data, width = self._source(), self._piece_bytes(self.host.size)
        parts = [joined[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]

        def step(at: int) -> ChunkCopy:
            mine, pieces = data[at : at + width], [part[at : at + width] for part in parts]
            offsets = accumulate(map(len, pieces), initial=0)
            return ChunkCopy(len(mine), [(0, mine)], list(zip(offsets, pieces, strict=False)))

        self.pipeline.run(map(step, range(0, max(sizes), width)), exchange)

    def _check_consistency(self) -> list[int]:
        """Check that all ranks make this same call, and return each one's length along axis 0."""
        shape = str(self.shape)
        if self.name == "allgatherv":
            shape = shape.replace(str(self.shape[0]), "any", 1)
        op, root = self.options.get("op"), self.options.get("root")
        text = f"{self.dtype} of shape {shape}"
        text += "" if op is None else f", op='{op}'"
        text += "" if root is None else f", root={int(root)}"
        text = f"{self.name}({text}) in chunks of {self.chunk_bytes} bytes"
        return check_consistency(self.host, text, self.shape[0])

    def _on_host(self, chunk: Array, shape: tuple[int, ...]) -> Any:
        return getattr(self.host, self.name)(chunk.view(self.dtype).reshape(shape), **self.options)

    def _source(self) -> Bytes:
        device = self.pipeline.device
        return device.bytes_of(device.contiguous(self.array))

    def _new(self, shape: tuple[int, ...]) -> tuple[Native, Bytes]:
        out = self.pipeline.device.empty(shape, self.array)
        return out, self.pipeline.device.bytes_of(out)

    def _piece_bytes(self, pieces: int) -> int:
        """Return the bytes per piece, in whole elements, when `pieces` pieces share one chunk."""
        return self.chunk_bytes // pieces // self.dtype.itemsize * self.dtype.itemsize

    def _row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize
