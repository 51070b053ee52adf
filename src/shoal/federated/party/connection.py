"""One party's connection to the server: reaching it, and numbering the calls."""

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
    # Or parties in one process would share a connection, and gRPC's own delays between attempts.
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
_TLS_REFUSAL = re.compile("CERTIFICATE_VERIFY_FAILED|WRONG_VERSION_NUMBER|_ALERT_|Verification")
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
    """One after which the parties are still in step."""


class ServerConnection:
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
        self._attendance = Keepalive(channel)
        weakref.finalize(self, self._attendance.end)

    def round(self, method: str, data: bytes, **fields: int) -> bytes:
        """Take part in the next round. It is never retried: the server may have counted it."""
        sequence, started = self._sequence, time.monotonic()
        self._sequence += 1
        request = wire.REQUESTS[method](
            sequence_number=sequence, rank=self._rank, send_buffer=data, **fields
        )
        said = self.description.encode(errors="replace")[: wire.LONGEST_CALL_HEADER]
        headers = self._attendance.header, (wire.CALL_HEADER, said)
        try:
            reply: bytes = self._methods[method](request, self._timeout, headers).receive_buffer
        except grpc.RpcError as error:
            raise self._explain(error, sequence, time.monotonic() - started) from None
        return reply

    def close(self) -> None:
        self._attendance.end()
        self._channel.close()

    def _explain(self, error: grpc.RpcError, sequence: int, waited: float) -> ShoalError:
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


def connect(address: str, tls: grpc.ChannelCredentials | None, patience: float) -> grpc.Channel:
    """Return a channel that has reached the server, which may start up to `patience` s later."""
    parts = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
    if parts is None or not 0 < int(parts[1]) < 65536:
        raise InvalidArgument(f"the server's address must be 'host:port', not {address!r}")
    target = f"dns:///{address}"  # or a host named unix would be taken for a scheme
    deadline = time.monotonic() + patience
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
                f"could not reach the federated server at {address} within {patience:g} s: "
                f"{obstacle}. Start it, or raise `connect_timeout`. If it runs: {_TLS_ADVICE}"
            )
        time.sleep(min(backoff.next_delay(), left))


def _probe(channel: grpc.Channel, timeout: float) -> str | None:
    call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(_PROBE)
    try:
        call(b"", timeout=min(timeout, 60.0))
    except grpc.RpcError as error:
        if error.code() != StatusCode.UNIMPLEMENTED:
            return error.details() or error.code().name
    return None
