"""The communicator for arrays on a GPU."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from shoal.collective.arguments import ArgumentChecker, whole_number
from shoal.collective.base_communicator import BaseCommunicator
from shoal.device.chunks import ChunkedCall
from shoal.device.consistency_check import check_consistency
from shoal.device.libraries import Library, library_for
from shoal.device.on_host import HostDevice
from shoal.device.pipeline import Pipeline
from shoal.errors import InvalidArgument, Mismatch

_LARGEST_ITEM = np.dtype(np.clongdouble).itemsize
# The method that runs each collective in chunks, and the options that the host's method takes.
_COLLECTIVES: dict[str, tuple[Callable[[ChunkedCall], Any], tuple[str, ...]]] = {
    "allreduce": (ChunkedCall.in_place, ("op",)),
    "reduce": (ChunkedCall.in_place, ("op", "root")),
    "broadcast": (ChunkedCall.in_place, ("root",)),
    "allgather": (ChunkedCall.allgather, ()),
    "allgatherv": (ChunkedCall.allgatherv, ()),
    "reduce_scatter": (ChunkedCall.reduce_scatter, ("op",)),
}


class DeviceCommunicator(BaseCommunicator[Any]):
    """Collectives for CuPy arrays and torch tensors on one GPU, sent through `communicator`.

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
        super().__init__(communicator.rank, communicator.size)
        self._host = communicator
        self._chunk_bytes = whole_number("chunk_bytes", chunk_bytes, _LARGEST_ITEM * self.size)
        self._checker = ArgumentChecker(self.rank, self.size)
        self._pipelines: dict[Library, Pipeline] = {}

    def __repr__(self) -> str:
        return f"<DeviceCommunicator: GPU {self.device_ordinal}, rank {self.rank} of {self.size}>"

    def close(self) -> None:
        """Close the host communicator, which then refuses calls, and free the pinned buffers."""
        self._release()

    def _run(self, name: str, a: Any, op: Any, root: Any) -> Any:
        if name == "barrier":
            return self._host.barrier()
        operation, taken = _COLLECTIVES[name]
        options = {key: value for key, value in (("op", op), ("root", root)) if key in taken}
        with ExitStack() as stack:
            chunks = self._check(stack, name, a, options)
            if chunks.fits_one_chunk and isinstance(chunks.pipeline.device, HostDevice):
                return getattr(self._host, name)(a, **options)
            return operation(chunks)

    def _is_fatal(self, name: str, error: BaseException) -> bool:
        # The others may be waiting for a chunk, and would take our next call for it. A barrier has
        # no chunks, so its errors are left to the host communicator.
        return name != "barrier" and not isinstance(error, InvalidArgument | Mismatch)

    def _release(self) -> None:
        self._host.close()
        self._pipelines.clear()

    def _check(self, stack: ExitStack, name: str, a: Any, options: dict[str, Any]) -> ChunkedCall:
        """Validate the arguments, and select the array's device until `stack` exits.

        If the arguments are refused, the other ranks are told, so that they do not wait.
        """
        on_host = getattr(self._host, name)
        try:
            library = library_for(a, self.device_ordinal)
        except InvalidArgument as error:
            raise self._refusal(name, str(error)) from None
        pipeline = self._pipelines.get(library)
        if pipeline is None:
            pipeline = Pipeline(library(self.device_ordinal), self._chunk_bytes)
            self._pipelines[library] = pipeline
        stack.enter_context(pipeline.device.selected())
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
            on_host(probe, **options)  # the host refuses it too, and tells the others why
            raise
        if library is HostDevice:
            array, dtype = probe, probe.dtype
        elif call.writes and _overlaps(tuple(array.shape), strides):
            why = f"{name} works in place, but this array's elements overlap. Pass a copy."
            raise self._refusal(name, why)
        return ChunkedCall(
            self._host, pipeline, self._chunk_bytes, name, options, array, dtype, call.writes
        )

    def _refusal(self, name: str, why: str) -> InvalidArgument:
        """Tell the other ranks why this rank refuses its arguments, and return the error."""
        with suppress(Mismatch):
            check_consistency(self._host, f"{name}, refused because {why}")
        return InvalidArgument(why)


def _overlaps(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    axes = zip(strides, shape, strict=True)
    return 0 not in shape and any(stride == 0 and length > 1 for stride, length in axes)
