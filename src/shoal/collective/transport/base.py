"""The interface of a transport between two ranks, which shared memory and TCP both implement."""

from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Swap = Callable[[Array, bool], tuple[Array, Array]]

HEADER_BYTES = 32  # a multiple of every itemsize, so the data behind it is aligned
# Up to here, data is sent with the header: its extra copies cost less than another exchange.
SMALL_BYTES = 64 << 10


def message_payload(message: bytes, like: Array) -> Array:
    """View the data after a message's header as an array like `like`, or return `like` if none."""
    if len(message) == HEADER_BYTES:
        return like
    return np.ndarray(like.shape, like.dtype, message, HEADER_BYTES)


class Combine(Protocol):
    """A binary ufunc, called with `out` by name, as np.minimum requires."""

    def __call__(self, left: Array, right: Array, /, *, out: Array) -> object: ...


class Transport(Protocol):
    """An ordered channel to one peer, which must receive the same sizes in the same order.

    Arrays are flat and contiguous. Posting may return before the data has left, so a posted array
    must stay as it is until `flush` returns or the peer has answered it. A few posts of at most
    one chunk each never wait for the peer, so both sides may post before either receives.
    """

    def post(self, a: Array) -> None: ...

    def post_message(self, data: bytes) -> None: ...

    def flush(self) -> None: ...

    def recv_into(self, a: Array) -> None: ...

    def recv_combine(self, left: Array, out: Array, combine: Combine) -> None: ...

    def recv_message(self) -> bytes: ...

    def swapper(
        self,
        like: Array,
        header: Callable[[], bytes],
        on_mismatch: Callable[[bytes], NoReturn],
        is_first: bool,
    ) -> Swap:
        """Return `swap(a, sending)`, which exchanges a header, and `a` if `sending`, with the peer.

        `swap` returns what both sides sent, this side's first if `is_first`. If the headers differ,
        it calls `on_mismatch` with this side's. A side that was not sending gives an undefined
        array. `a` has the shape and dtype of `like`, any layout, and at most `SMALL_BYTES`. The
        results are valid until this transport is next used.
        """
