"""The interface to a device's memory, streams and events, which each array library implements."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from shoal.collective.transport.base import Array

Native = Any  # an array of the device's library
Bytes = Any  # a flat, contiguous device array of uint8, which can be sliced


class DeviceEvent(Protocol):
    """A marker in a stream's queue of work, such as a CUDA event."""

    def synchronize(self) -> None:
        """Block this thread until the work queued before the event is done."""


class DeviceStream(Protocol):
    """An ordered queue of work, such as a CUDA stream. Every method queues and returns at once."""

    def record(self) -> DeviceEvent: ...

    def wait(self, event: DeviceEvent) -> None: ...

    def download(self, source: Bytes, target: Array) -> None: ...

    def upload(self, source: Array, target: Bytes) -> None: ...


class Device(Protocol):
    """A device's memory and streams, as reached through one array library.

    Methods are called inside `selected()`, and queue their work on the caller's stream.
    """

    def selected(self) -> AbstractContextManager[object]: ...

    def current_stream(self) -> DeviceStream: ...

    def new_stream(self) -> DeviceStream: ...

    def pinned(self, nbytes: int) -> Array: ...

    def view(self, a: Any) -> tuple[Native, np.dtype[Any], tuple[int, ...]]:
        """Return `a` as this library's array, without a copy, and its dtype and strides."""

    def empty(self, shape: tuple[int, ...], like: Native) -> Native: ...

    def contiguous(self, a: Native) -> Native:
        """Return `a` itself if it is in C order, or else a copy that is."""

    def bytes_of(self, contiguous: Native) -> Bytes: ...

    def assign(self, target: Native, source: Native) -> None: ...
