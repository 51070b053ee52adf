"""A party's connection to the federated server: connecting, sending requests and mapping errors."""

import re
import time
import weakref
from typing import Any

import grpc
from grpc import StatusCode

from shoal.backoff import ExponentialBackoff
from shoal.errors import (
    Forbidden,
    InvalidArgument,
    Mismatch,
    PeerLost,
    PeerTimeout,
    ShoalError,
    Unavailable,
)
from shoal.federated import wire
from shoal.federated.party.keepalive import Keepalive

_ADDRESS = re.compile(r"(?:[\w.-]+|\[[\w:.%]+\]):(\d{1,5})", re.ASCII)
_OPTIONS = (
    *wire.LARGE_MESSAGE_OPTIONS,
    # Otherwise parties in one process would share a connection, and gRPC's reconnection delays.
    ("grpc.use_local_subchannel_pool", 1),
    # These find a server that has frozen or vanished during a call.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
)
# The protocol has no greeting. A server that says it lacks this method has been reached.
_PROBE = f"/{wire.SERVICE}/Probe"
_SHORTEST_PROBE = 0.5
_TLS_REFUSAL = re.compile(
    "CERTIFICATE_VERIFY_FAILED|WRONG_VERSION_NUMBER|_ALERT_|Verification|not in peer certificate"
)
_TLS_ADVICE = (
    "Check that both sides use TLS or neither does, that each trusts the other's CA, and that the "
    "server's certificate names this host."
)
_ERRORS: dict[StatusCode, type[ShoalError]] = {
    StatusCode.INVALID_ARGUMENT: InvalidArgument,
    StatusCode.FAILED_PRECONDITION: Mismatch,
    StatusCode.RESOURCE_EXHAUSTED: Unavailable,
    StatusCode.DEADLINE_EXCEEDED: PeerTimeout,
    StatusCode.PERMISSION_DENIED: Forbidden,
}


class Disagreement(Mismatch):
    """A `Mismatch` after which the parties are still in step, and can make further calls."""


class ServerConnection:
    """A party's gRPC channel to the federated server, which numbers its requests in sequence."""

    def __init__(self, channel: grpc.Channel, address: str, rank: int, timeout: float | None):
        self._channel = channel
        self._address = address
        self._rank = rank
        self._timeout = timeout
        self._sequence = 0
        self.description = ""  # of the call that the next rounds belong to
        self._methods: dict[str, grpc.UnaryUnaryMultiCallable[Any, Any]] = {
            method: channel.unary_unary(
                wire.PATHS[method], request.SerializeToString, wire.Reply.FromString
            )
            for method, request in wire.REQUESTS.items()
        }
        self._keepalive = Keepalive(channel)
        weakref.finalize(self, self._keepalive.end)

    def round(self, method: str, data: bytes, **fields: int) -> bytes:
        """Send this party's next request, and return the reply once all parties have sent theirs.

        The request is never retried, because the server may have counted it.
        """
        sequence, started = self._sequence, time.monotonic()
        self._sequence += 1
        request = wire.REQUESTS[method](
            sequence_number=sequence, rank=self._rank, send_buffer=data, **fields
        )
        description = self.description.encode(errors="replace")[: wire.LONGEST_CALL_HEADER]
        headers = self._keepalive.header, (wire.CALL_HEADER, description)
        try:
            reply: bytes = self._methods[method](request, self._timeout, headers).receive_buffer
        except grpc.RpcError as error:
            raise self._to_shoal_error(error, sequence, time.monotonic() - started) from None
        return reply

    def close(self) -> None:
        self._keepalive.end()
        self._channel.close()

    def _to_shoal_error(self, error: grpc.RpcError, sequence: int, waited: float) -> ShoalError:
        code, details = error.code(), error.details() or ""
        server = f"the federated server at {self._address}"
        if code == StatusCode.FAILED_PRECONDITION and details.startswith("the parties disagree"):
            return Disagreement(details)
        if code == StatusCode.DEADLINE_EXCEEDED and self._timeout and waited >= self._timeout:
            return PeerTimeout(
                f"{server} did not finish round {sequence} within {self._timeout:g} s. Its log "
                "says which rank it waited for. If that party is only slow, raise `timeout`."
            )
        if code in _ERRORS:
            return _ERRORS[code](details)
        if code == StatusCode.ABORTED:
            return PeerLost(details)
        return PeerLost(f"lost {server} in round {sequence}: {details}")


def connect(
    address: str, tls: grpc.ChannelCredentials | None, connect_timeout: float
) -> grpc.Channel:
    """Return a channel to the server, retrying for `connect_timeout` seconds until it answers."""
    parts = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
    if parts is None or not 0 < int(parts[1]) < 65536:
        raise InvalidArgument(f"the server's address must be 'host:port', not {address!r}")
    target = f"dns:///{address}"  # or a host named unix would be taken for a scheme
    deadline = time.monotonic() + connect_timeout
    backoff = ExponentialBackoff(initial=0.05, maximum=2.0)
    while True:
        if tls is None:
            channel = grpc.insecure_channel(target, _OPTIONS)
        else:
            channel = grpc.secure_channel(target, tls, _OPTIONS)
        obstacle = _probe(channel, max(deadline - time.monotonic(), _SHORTEST_PROBE))
        if obstacle is None:
            return channel
        channel.close()
        if _TLS_REFUSAL.search(obstacle):
            raise Forbidden(
                f"TLS with the federated server at {address} failed: {obstacle}. {_TLS_ADVICE}"
            )
        left = deadline - time.monotonic()
        if left <= 0:
            raise PeerTimeout(
                f"could not reach the federated server at {address} within {connect_timeout:g} s: "
                f"{obstacle}. Start it, or raise `connect_timeout`. If it runs: {_TLS_ADVICE}"
            )
        time.sleep(min(backoff.next_delay(), left))


def _probe(channel: grpc.Channel, timeout: float) -> str | None:
    """Return None if the server answers on `channel`, or else the reason why it does not."""
    call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(_PROBE)
    try:
        call(b"", timeout=min(timeout, 60.0))
    except grpc.RpcError as error:
        if error.code() != StatusCode.UNIMPLEMENTED:
            return error.details() or error.code().name
    return None
