"""shoal's errors as subclasses of `RuntimeError`, which scripts written for Gloo catch."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.distributed import DistBackendError

from shoal import errors


class InvalidArgument(errors.InvalidArgument, DistBackendError):
    """An operation was given an argument that the backend cannot use."""


class Mismatch(errors.Mismatch, DistBackendError):
    """The ranks made different calls, or passed tensors that do not match."""


class PeerLost(errors.PeerLost, DistBackendError):
    """Another rank died, failed or left the process group."""


class PeerTimeout(errors.PeerTimeout, PeerLost):
    """Another rank did not respond within the timeout."""


_FOR_TORCH: dict[type[Exception], type[Exception]] = {
    errors.InvalidArgument: InvalidArgument,
    errors.Mismatch: Mismatch,
    errors.PeerLost: PeerLost,
    errors.PeerTimeout: PeerTimeout,
}


def for_torch(error: Exception) -> Exception:
    """Return a shoal error as its counterpart in this module, and any other error unchanged."""
    kind = _FOR_TORCH.get(type(error))
    return kind(str(error)) if kind else error


@contextmanager
def as_torch_errors() -> Iterator[None]:
    try:
        yield
    except errors.ShoalError as error:
        raise for_torch(error) from None
