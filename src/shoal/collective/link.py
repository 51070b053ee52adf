"""What every transport offers between two ranks."""

from typing import Any, Protocol

from numpy.typing import NDArray

Array = NDArray[Any]


class Combine(Protocol):
    """A binary ufunc, called as (left, right, out)."""

    def __call__(self, left: Array, right: Array, out: Array, /) -> object: ...


class Link(Protocol):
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
