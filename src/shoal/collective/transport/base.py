"""What every transport offers between two ranks."""

from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Swap = Callable[[Array, bool], tuple[Array, Array]]

HEADER_BYTES = 32  # a multiple of every itemsize, so the data behind it is aligned
# Up to here, data rides with the header: its extra copies cost less than another exchange.
SMALL_BYTES = 64 << 10


def behind_header(message: bytes, like: Array) -> Array:
    """View the data of a message as an array such as `like`, which stands in if there is none."""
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
        differ: Callable[[bytes], NoReturn],
        is_first: bool,
    ) -> Swap:
        """Make `swap(a, sending)`, which sends a header, and `a` if `sending`, as the peer does.

        It returns what both sent, this side's first if `is_first`, or calls `differ` with this
        side's header if the other's is not the same. A side that was not sending gives an undefined
        array. `a` is like `like` but has any layout, and at most `SMALL_BYTES`. The results are
        valid until this link is next used.
        """
