"""shoal's errors, made `RuntimeError`s too, because that is what scripts written for Gloo catch."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.distributed import DistBackendError

from shoal import errors


class InvalidArgument(errors.InvalidArgument, DistBackendError):
    pass


class Mismatch(errors.Mismatch, DistBackendError):
    pass


class PeerLost(errors.PeerLost, DistBackendError):
    pass


class PeerTimeout(errors.PeerTimeout, PeerLost):
    pass


_FOR_TORCH: dict[type[Exception], type[Exception]] = {
    errors.InvalidArgument: InvalidArgument,
    errors.Mismatch: Mismatch,
    errors.PeerLost: PeerLost,
    errors.PeerTimeout: PeerTimeout,
}


def for_torch(error: Exception) -> Exception:
    kind = _FOR_TORCH.get(type(error))
    return kind(str(error)) if kind else error


@contextmanager
def as_torch_errors() -> Iterator[None]:
    try:
        yield
    except errors.ShoalError as error:
        raise for_torch(error) from None
