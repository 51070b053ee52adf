"""The collectives that a party calls."""

import threading
from collections.abc import Callable
from contextlib import suppress
from numbers import Real
from typing import Any, Self, TypeVar

from shoal.collective.algorithms.consistency_check import NOTHING
from shoal.collective.arguments import CallSignature, Checker, whole_number
from shoal.collective.transport.base import Array
from shoal.errors import InvalidArgument, Mismatch, PeerLost, ShoalError
from shoal.federated import wire
from shoal.federated.party.collectives import FederatedCollectives
from shoal.federated.party.connection import Disagreement, ServerConnection, connect
from shoal.federated.tls import File, party_credentials

_A = TypeVar("_A")
_R = TypeVar("_R")

_FOR_EVER = 1e8  # seconds; gRPC takes a deadline much further off for one that has passed
_LARGEST_ARRAY = wire.LARGEST_MESSAGE - 1024  # leaves room for a request's other fields


class FederatedCommunicator:
    """The methods of `shoal.world()`, through the federated server at `address`.

    Give `cert`, `key` and `server_ca`, which are PEM files, or else `insecure=True`. Making one
    waits up to `connect_timeout` seconds for the server, and not for the other parties. `timeout`
    bounds each round. None, for either, waits for ever.

    After a `Mismatch` of arguments or an `InvalidArgument` of this rank's, its array is unchanged
    and the parties are still in step. After any other error it has failed for good.
    """

    def __init__(
        self,
        world_size: int,
        rank: int,
        address: str,
        *,
        cert: File | None = None,
        key: File | None = None,
        server_ca: File | None = None,
        insecure: bool = False,
        timeout: float | None = 1800.0,
        connect_timeout: float | None = 60.0,
    ) -> None:
        self.size = whole_number("world_size", world_size, 1, 2**31 - 1)
        self.rank = whole_number("rank", rank, 0, self.size - 1)
        timeout = _seconds("timeout", timeout)
        patience = _seconds("connect_timeout", connect_timeout)
        channel = connect(address, party_credentials(cert, key, server_ca, insecure), patience)
        self._link = ServerConnection(channel, address, self.rank, timeout)
        self._checker = Checker(self.rank, self.size)
        self._operations = FederatedCollectives(self._link, self.rank, self.size)
        self._busy = threading.Lock()
        self._ended: tuple[type[ShoalError], str] | None = None

    def __repr__(self) -> str:
        return f"<FederatedCommunicator: rank {self.rank} of {self.size}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def allreduce(self, a: _A, op: str = "sum") -> _A:
        """Replace `a` with the reduction of every rank's, and return it."""
        self._call(self._operations.reduce, "allreduce", a, op, 0)
        return a

    def reduce(self, a: _A, op: str = "sum", root: int = 0) -> _A:
        """Like `allreduce` on `root`; the other ranks' arrays stay as they are."""
        self._call(self._operations.reduce, "reduce", a, op, root)
        return a

    def broadcast(self, a: _A, root: int = 0) -> _A:
        """Replace `a` with the root's, and return it."""
        self._call(self._operations.broadcast, "broadcast", a, None, root)
        return a

    def allgather(self, a: Any) -> Array:
        """Return a new array of shape (size, *a.shape) with every rank's `a`."""
        return self._call(self._operations.allgather, "allgather", a, None, 0)

    def allgatherv(self, a: Any) -> tuple[Array, list[int]]:
        """Return every rank's `a` joined along axis 0, where they may differ, and each length."""
        return self._call(self._operations.allgatherv, "allgatherv", a, None, 0)

    def reduce_scatter(self, a: Any, op: str = "sum") -> Array:
        """Return this rank's part of the reduction, cut along axis 0 as by `np.array_split`."""
        return self._call(self._operations.reduce_scatter, "reduce_scatter", a, op, 0)

    def barrier(self) -> None:
        """Return once every rank has called it."""
        self._call(self._operations.barrier, "barrier", NOTHING, None, 0)

    def close(self) -> None:
        """Hang up. A call that another thread has open ends, and so does its round."""
        self._end(InvalidArgument, "this communicator is closed")

    def _call(
        self,
        operation: Callable[[CallSignature, Array, Any], _R],
        name: str,
        a: Any,
        op: Any,
        root: Any,
    ) -> _R:
        if self._ended:
            kind, message = self._ended
            raise kind(message)
        if not self._busy.acquire(False):
            raise InvalidArgument(
                "another thread is inside a call on this communicator. Make one call at a time."
            )
        try:
            try:
                array, call = self._checker.check(name, a, op, root)
                _check_size(array)
            except InvalidArgument as error:
                refusal = error
                self._link.description = f"{name}, refused because {error}"
                with suppress(Disagreement):  # the others are waiting in this call
                    self._operations.refuse()
            else:
                self._link.description = f"{call.text} in a world of {self.size}"
                return operation(call, array, op)
        except Disagreement as error:
            raise Mismatch(f"{error}\n  rank {self.rank} called {call.text}") from None
        except BaseException as error:
            self._end(
                PeerLost, f"this communicator cannot be used since {name} failed with {error!r}"
            )
            raise
        finally:
            self._busy.release()
        raise refusal

    def _end(self, kind: type[ShoalError], message: str) -> None:
        self._ended = self._ended or (kind, message)
        self._link.close()


def _check_size(array: Array) -> None:
    if array.nbytes > _LARGEST_ARRAY:
        raise InvalidArgument(
            f"this array has {array.nbytes} bytes, but a message holds under 2 GiB. "
            "Send it in pieces."
        )


def _seconds(name: str, value: Any) -> float:
    if value is None:
        return _FOR_EVER
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0:
        raise InvalidArgument(f"{name} must be above 0 seconds, or None, not {value!r}")
    return min(float(value), _FOR_EVER)
