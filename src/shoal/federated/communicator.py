"""The communicator that a party uses to run collectives through a federated server."""

from contextlib import suppress
from numbers import Real
from typing import Any, Self

from shoal.collective.arguments import ArgumentChecker, whole_number
from shoal.collective.base_communicator import BaseCommunicator
from shoal.collective.transport.base import Array
from shoal.errors import InvalidArgument, Mismatch
from shoal.federated import wire
from shoal.federated.party.collectives import FederatedCollectives
from shoal.federated.party.connection import Disagreement, ServerConnection, connect
from shoal.federated.tls import File, party_credentials

_FOREVER = 1e8  # seconds; gRPC takes a deadline much further off for one that has passed
_LARGEST_ARRAY = wire.LARGEST_MESSAGE - 1024  # leaves space for a request's other fields


class FederatedCommunicator(BaseCommunicator[Array]):
    """The collectives of `shoal.world()`, run through the federated server at `address`.

    Give `cert`, `key` and `server_ca`, which are PEM files, or else `insecure=True`. The
    constructor waits up to `connect_timeout` seconds for the server, and not for the other parties.
    `timeout` bounds each round, that is, each request to the server. None, for either, waits for
    ever.

    After a `Mismatch` of arguments or an `InvalidArgument` of this rank's, its array is unchanged
    and the parties are still in step. After any other error the communicator has failed for good.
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
        size = whole_number("world_size", world_size, 1, 2**31 - 1)
        super().__init__(whole_number("rank", rank, 0, size - 1), size)
        timeout = _seconds("timeout", timeout)
        connect_seconds = _seconds("connect_timeout", connect_timeout)
        channel = connect(
            address, party_credentials(cert, key, server_ca, insecure), connect_seconds
        )
        self._connection = ServerConnection(channel, address, self.rank, timeout)
        self._checker = ArgumentChecker(self.rank, self.size)
        self._collectives = FederatedCollectives(self._connection, self.rank, self.size)

    def __repr__(self) -> str:
        return f"<FederatedCommunicator: rank {self.rank} of {self.size}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, name: str, a: Any, op: Any, root: Any) -> Any:
        try:
            array, call = self._checker.check(name, a, op, root)
            _check_size(array)
        except InvalidArgument as error:
            self._connection.description = f"{name}, refused because {error}"
            with suppress(Disagreement):  # the others are waiting in this call
                self._collectives.refuse()
            return error
        self._connection.description = f"{call.text} in a world of {self.size}"
        try:
            return getattr(self._collectives, name)(call, array, op)
        except Disagreement as error:
            return Mismatch(f"{error}\n  rank {self.rank} called {call.text}")

    def _release(self) -> None:
        self._connection.close()


def _check_size(array: Array) -> None:
    if array.nbytes > _LARGEST_ARRAY:
        raise InvalidArgument(
            f"this array has {array.nbytes} bytes, but a message holds under 2 GiB. "
            "Send it in pieces."
        )


def _seconds(name: str, value: Any) -> float:
    if value is None:
        return _FOREVER
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0:
        raise InvalidArgument(f"{name} must be above 0 seconds, or None, not {value!r}")
    return min(float(value), _FOREVER)
