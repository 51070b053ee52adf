"""Host memory behind a GPU's interface, so that ranks with and without a GPU chunk arrays alike."""

from contextlib import nullcontext
from typing import Any

import numpy as np

from shoal.collective.arguments import as_array
from shoal.collective.transport.base import Array
from shoal.device.memory import DeviceEvent, DeviceStream


class _SynchronousStream:
    """A stream whose copies finish at once. With nothing to wait for, it is also its own event."""

    def record(self) -> DeviceEvent:
        return self

    def wait(self, event: DeviceEvent) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def download(self, source: Array, target: Array) -> None:
        target[...] = source

    upload = download


class HostDevice:
    """Host memory and NumPy arrays, with the methods of a GPU device."""

    def __init__(self, ordinal: int) -> None:
        pass

    def selected(self) -> nullcontext[None]:
        return nullcontext()

    def current_stream(self) -> DeviceStream:
        return _SynchronousStream()

    new_stream = current_stream

    def pinned(self, nbytes: int) -> Array:
        return np.empty(nbytes, np.uint8)

    def view(self, a: Any) -> tuple[Array, np.dtype[Any], tuple[int, ...]]:
        array = as_array(a)
        return array, array.dtype, array.strides

    def empty(self, shape: tuple[int, ...], like: Array) -> Array:
        return np.empty(shape, like.dtype)

    def contiguous(self, a: Array) -> Array:
        return a if a.flags.c_contiguous else a.copy("C")

    def bytes_of(self, contiguous: Array) -> Array:
        return contiguous.reshape(-1).view(np.uint8)

    def assign(self, target: Array, source: Array) -> None:
        target[...] = source
