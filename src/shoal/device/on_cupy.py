"""GPU memory, streams and copies, implemented with CuPy."""

from importlib import import_module
from typing import Any

import numpy as np

from shoal.collective.transport.base import Array
from shoal.device.memory import Bytes, DeviceEvent, DeviceStream, Native

cupy = import_module("cupy")


class _CupyStream:
    """A CUDA stream of CuPy's, with asynchronous copies to and from pinned memory."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def record(self) -> DeviceEvent:
        event: DeviceEvent = self._stream.record(cupy.cuda.Event(disable_timing=True))
        return event

    def wait(self, event: DeviceEvent) -> None:
        self._stream.wait_event(event)

    def download(self, source: Bytes, target: Array) -> None:
        source.data.copy_to_host_async(target.ctypes.data, target.nbytes, self._stream)

    def upload(self, source: Array, target: Bytes) -> None:
        target.data.copy_from_host_async(source.ctypes.data, source.nbytes, self._stream)


class CupyDevice:
    """One GPU's memory and streams, reached through CuPy."""

    def __init__(self, ordinal: int) -> None:
        self._ordinal = ordinal

    def selected(self) -> Any:
        return cupy.cuda.Device(self._ordinal)

    def current_stream(self) -> DeviceStream:
        return _CupyStream(cupy.cuda.get_current_stream())

    def new_stream(self) -> DeviceStream:
        return _CupyStream(cupy.cuda.Stream(non_blocking=True))

    def pinned(self, nbytes: int) -> Array:
        return np.ndarray(nbytes, np.uint8, cupy.cuda.alloc_pinned_memory(nbytes))

    def view(self, a: Any) -> tuple[Native, np.dtype[Any], tuple[int, ...]]:
        array = a if isinstance(a, cupy.ndarray) else cupy.from_dlpack(a)
        return array, array.dtype, array.strides

    def empty(self, shape: tuple[int, ...], like: Native) -> Native:
        return cupy.empty(shape, like.dtype)

    def contiguous(self, a: Native) -> Native:
        return a if a.flags.c_contiguous else a.copy("C")

    def bytes_of(self, contiguous: Native) -> Bytes:
        return cupy.ndarray((contiguous.nbytes,), np.uint8, contiguous.data)

    def assign(self, target: Native, source: Native) -> None:
        cupy.copyto(target, source)
