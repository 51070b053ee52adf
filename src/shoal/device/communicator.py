"""The collectives that users call with GPU arrays."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import numpy as np

from shoal.collective.arguments import Checker, whole_number
from shoal.device.chunks import Chunks
from shoal.device.consistency_check import agree
from shoal.device.libraries import Library, library_for
from shoal.device.on_host import HostDevice
from shoal.device.pipeline import Pipeline
from shoal.errors import InvalidArgument, Mismatch, PeerLost

_A = TypeVar("_A")

_LARGEST_ITEM = np.dtype(np.clongdouble).itemsize


class DeviceCommunicator:
    """The methods of `communicator`, for CuPy arrays and torch tensors on one GPU.

    A call follows the work queued on the library's current stream, and later work on that stream
    sees its result. New arrays are of the argument's library. Host arrays are taken too, need no
    GPU, and give NumPy results. Every rank wraps its communicator, with the same `chunk_bytes`.
    """

    def __init__(self, device_ordinal: int, communicator: Any, *, chunk_bytes: int = 4 << 20):
        self.device_ordinal = whole_number("device_ordinal", device_ordinal, 0)
        if not all(hasattr(communicator, name) for name in ("rank", "size", "allreduce")):
            raise InvalidArgument(
                "communicator must be shoal.world() or a FederatedCommunicator, "
                f"not {communicator!r}"
            )
        self.rank: int = communicator.rank
        self.size: int = communicator.size
        self._host = communicator
        self._chunk_bytes = whole_number("chunk_bytes", chunk_bytes, _LARGEST_ITEM * self.size)
        self._checker = Checker(self.rank, self.size)
        self._pipelines: dict[Library, Pipeline] = {}
        self._busy = threading.Lock()
        self._failure: str | None = None

    def __repr__(self) -> str:
        return f"<DeviceCommunicator: GPU {self.device_ordinal}, rank {self.rank} of {self.size}>"

    def allreduce(self, a: _A, op: str = "sum") -> _A:
        """Replace `a` with the reduction of every rank's, and return it."""
        self._call(Chunks.in_place, "allreduce", a, op=op)
        return a

    def reduce(self, a: _A, op: str = "sum", root: int = 0) -> _A:
        """Like `allreduce` on `root`; the other ranks' arrays stay as they are."""
        self._call(Chunks.in_place, "reduce", a, op=op, root=root)
        return a

    def broadcast(self, a: _A, root: int = 0) -> _A:
        """Replace `a` with the root's, and return it."""
        self._call(Chunks.in_place, "broadcast", a, root=root)
        return a

    def allgather(self, a: Any) -> Any:
        """Return a new array of shape (size, *a.shape) with every rank's `a`."""
        return self._call(Chunks.allgather, "allgather", a)

    def allgatherv(self, a: Any) -> tuple[Any, list[int]]:
        """Return every rank's `a` joined along axis 0, where they may differ, and each length."""
        joined, lengths = self._call(Chunks.allgatherv, "allgatherv", a)
        return joined, lengths

    def reduce_scatter(self, a: Any, op: str = "sum") -> Any:
        """Return this rank's part of the reduction, cut along axis 0 as by `np.array_split`."""
        return self._call(Chunks.reduce_scatter, "reduce_scatter", a, op=op)

    def barrier(self) -> None:
        """Return once every rank has called it. It does not wait for the GPU."""
        with self._turn():
            self._host.barrier()

    def close(self) -> None:
        """Close the host communicator, and let go of the pinned buffers."""
        self._host.close()
        self._pipelines.clear()

    def _turn(self) -> ExitStack:
        if self._failure:
            raise PeerLost(self._failure)
        if not self._busy.acquire(False):
            raise InvalidArgument(
                "another thread is inside a call on this communicator. Make one call at a time."
            )
        turn = ExitStack()
        turn.callback(self._busy.release)
        return turn

    def _call(self, operation: Callable[[Chunks], Any], name: str, a: Any, **options: Any) -> Any:
        with self._turn() as turn:
            try:
                chunks = self._check(turn, name, a, options)
                if chunks.fits_one and isinstance(chunks.pipeline.device, HostDevice):
                    return getattr(self._host, name)(a, **options)
                return operation(chunks)
            except (InvalidArgument, Mismatch):
                raise
            except BaseException as error:
                # The others may be waiting for a chunk, and would take our next call for it.
                self._failure = (
                    f"this communicator cannot be used since {name} failed with {error!r}"
                )
                self.close()
                raise

    def _check(self, turn: ExitStack, name: str, a: Any, options: dict[str, Any]) -> Chunks:
        """Select the device for the rest of the turn. The other ranks learn of any refusal."""
        on_host = getattr(self._host, name)
        try:
            library = library_for(a, self.device_ordinal)
        except InvalidArgument as error:
            raise self._refusal(name, str(error)) from None
        pipeline = self._pipelines.get(library)
        if pipeline is None:
            pipeline = Pipeline(library(self.device_ordinal), self._chunk_bytes)
            self._pipelines[library] = pipeline
        turn.enter_context(pipeline.device.selected())
        probe = a
        if library is not HostDevice:
            try:
                array, dtype, strides = pipeline.device.view(a)
            except (TypeError, ValueError, RuntimeError, BufferError) as error:
                why = f"this {type(a).__name__} cannot be used ({error}). Convert it first."
                raise self._refusal(name, why) from None
            probe = np.empty((0,) * len(array.shape), dtype)  # enough to check all but the memory
        try:
            probe, call = self._checker.check(
                name, probe, options.get("op"), options.get("root", 0)
            )
        except InvalidArgument:
            on_host(probe, **options)  # which refuses alike, and tells the others why
            raise
        if library is HostDevice:
            array, dtype = probe, probe.dtype
        elif call.writes and _overlaps(tuple(array.shape), strides):
            why = f"{name} works in place, but this array's elements overlap. Pass a copy."
            raise self._refusal(name, why)
        return Chunks(
            self._host, pipeline, self._chunk_bytes, name, options, array, dtype, call.writes
        )

    def _refusal(self, name: str, why: str) -> InvalidArgument:
        with suppress(Mismatch):
            agree(self._host, f"{name}, refused because {why}")
        return InvalidArgument(why)


def _overlaps(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    axes = zip(strides, shape, strict=True)
    return 0 not in shape and any(stride == 0 and length > 1 for stride, length in axes)
