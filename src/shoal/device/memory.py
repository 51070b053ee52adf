"""What the rest of this package needs from a device and its array library."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from shoal.collective.transport.base import Array

Native = Any  # an array of the device's library
Bytes = Any  # a flat, contiguous one of uint8, which can be sliced


class DeviceEvent(Protocol):
    def synchronize(self) -> None:
        """Block this thread until the work queued before the event is done."""


class DeviceStream(Protocol):
    """A queue of work, done in order. Every method only queues, and returns at once."""

    def record(self) -> DeviceEvent: ...

    def wait(self, event: DeviceEvent) -> None: ...

    def download(self, source: Bytes, target: Array) -> None: ...

    def upload(self, source: Array, target: Bytes) -> None: ...


class Device(Protocol):
    """Methods are called inside `selected`, and queue their work on the caller's stream."""

    def selected(self) -> AbstractContextManager[object]: ...

    def current_stream(self) -> DeviceStream: ...

    def new_stream(self) -> DeviceStream: ...

    def pinned(self, nbytes: int) -> Array: ...

    def view(self, a: Any) -> tuple[Native, np.dtype[Any], tuple[int, ...]]:
        """`a` without a copy, with its dtype and strides."""

    def empty(self, shape: tuple[int, ...], like: Native) -> Native: ...

    def contiguous(self, a: Native) -> Native:
        """`a` itself if it is in C order, or else a copy that is."""

    def bytes_of(self, contiguous: Native) -> Bytes: ...

    def assign(self, target: Native, source: Native) -> None: ...
