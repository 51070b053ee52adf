"""The federated server's gRPC side: settings, the listening port and the request handlers."""

import math
import socket
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Self

import grpc

from shoal.collective.arguments import whole_number
from shoal.errors import InvalidArgument, Unavailable
from shoal.federated import wire
from shoal.federated.coordinator import RoundCoordinator, log
from shoal.federated.party_requests import Fault, parse
from shoal.federated.rank_bindings import RankBindings
from shoal.federated.tls import File, server_credentials
from shoal.util.units import format_size

MAX_PARTIES = 1024
_LARGEST_BUFFER = wire.LARGEST_MESSAGE - 1024  # leaves space for a request's other fields
# gRPC's own refusal names neither the rank nor the setting, so it is set above our limit.
_OVERSHOOT = 256 << 20
_STOP_GRACE = 2.0
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # or two servers could share a port, each with half the parties
    # These find a host that has vanished. XGBoost's client answers slowly while it computes.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    # A party may ping for as long as it waits.
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.http2.max_pings_without_data", 0),
)


class FederatedServer:
    """A server for XGBoost's federated protocol, which serves `parties` parties, job after job.

    It serves on threads of its own, from when it is made until `close()`. Give `cert`, `key` and
    `client_ca`, which are PEM files, or else `insecure=True`. `ties` maps a rank to the common name
    that its certificate must have. `round_timeout` is in seconds, counted from a round's first
    call, and `max_message` is in bytes.
    """

    def __init__(
        self,
        parties: int,
        port: int = 0,
        host: str = "127.0.0.1",
        *,
        cert: File | None = None,
        key: File | None = None,
        client_ca: File | None = None,
        insecure: bool = False,
        ties: Mapping[int, str] | None = None,
        round_timeout: float = 600.0,
        max_message: int = 1 << 30,
    ) -> None:
        parties = whole_number("--parties", parties, 1, MAX_PARTIES)
        port = whole_number("--port", port, 0, 65535)
        max_message = whole_number("--max-message, in bytes,", max_message, 1, 2 << 30)
        self._max_message = min(max_message, _LARGEST_BUFFER)
        if not (isinstance(round_timeout, int | float) and 0 < round_timeout < math.inf):
            raise InvalidArgument(f"--round-timeout must be above 0 s, not {round_timeout!r}.")
        tls = server_credentials(cert, key, client_ca, insecure)
        if ties and tls is None:
            raise InvalidArgument("--tie needs TLS: with --insecure there are no certificates.")
        self._bindings = None if tls is None else RankBindings(ties or {}, parties)
        self._coordinator = RoundCoordinator(parties, float(round_timeout), self._max_message)

        # A party's next call can overlap its last, and surplus parties need a thread to be refused.
        calls = 2 * parties + 16 + self._coordinator.max_keepalives
        largest = min(self._max_message + _OVERSHOOT, wire.LARGEST_MESSAGE)
        self._threads = ThreadPoolExecutor(calls, thread_name_prefix="shoal-federated")
        self._server = grpc.server(
            self._threads,
            [self._handlers()],
            options=(*_OPTIONS, ("grpc.max_receive_message_length", largest)),
            maximum_concurrent_rpcs=calls,
        )
        self._host = host.removeprefix("[").removesuffix("]")
        self._port = _listen(self._server, self._host, port, tls)
        self._server.start()

    @property
    def port(self) -> int:
        return self._port

    @property
    def address(self) -> str:
        """The server's `host:port`, as a party on this machine would give it."""
        return _host_port(
            "127.0.0.1" if self._host in ("0.0.0.0", "::") else self._host, self._port
        )

    def close(self) -> None:
        """Stop the server. A round in progress fails, but replies already sent still arrive."""
        self._coordinator.stop()
        self._server.stop(_STOP_GRACE).wait()
        self._threads.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _handlers(self) -> grpc.GenericRpcHandler:
        # On the wire a unary call is a stream of one. A stream handler also sees the requests that
        # gRPC refuses.
        handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            method: grpc.stream_unary_rpc_method_handler(partial(self._handle, method))
            for method in wire.METHODS
        }
        handlers[wire.ATTEND] = grpc.stream_unary_rpc_method_handler(self._handle_keepalive)
        return grpc.method_handlers_generic_handler(wire.SERVICE, handlers)

    def _handle_keepalive(self, _: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        if not (self._bindings and self._bindings.is_outsider(context.auth_context())):
            self._coordinator.serve_keepalive(_headers(context)[1], context.add_callback)
        return b""

    def _handle(self, method: str, stream: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        outcome = self._answer(method, stream, context)
        if isinstance(outcome, Fault):
            context.abort(*outcome)
        return outcome

    def _answer(
        self, method: str, stream: Iterator[bytes], context: grpc.ServicerContext
    ) -> bytes | Fault:
        job = self._coordinator.job
        try:
            call = parse(method, next(stream))
        except (StopIteration, grpc.RpcError):
            fault = Fault(
                grpc.StatusCode.ABORTED,
                f"a request from {context.peer()} broke off: that party died, or it sent far more "
                f"than the server's --max-message of {format_size(self._max_message)}.",
            )
            if self._bindings and self._bindings.is_outsider(context.auth_context()):
                return _refused(fault, context)
            self._coordinator.fail_job(job, fault)
            return fault
        if isinstance(call, Fault):
            return _refused(call, context)
        if self._bindings and (
            refusal := self._bindings.refusal(call.rank, context.auth_context())
        ):
            return _refused(refusal, context)
        description, party = _headers(context)
        call = call._replace(description=description, party=party)
        return self._coordinator.answer(call, context.add_callback)


def _headers(context: grpc.ServicerContext) -> tuple[str, bytes]:
    """Return the call's description and the party's id. XGBoost's own clients send neither."""
    sent = {key: value for key, value in context.invocation_metadata() if isinstance(value, bytes)}
    text = sent.get(wire.CALL_HEADER, b"")[: wire.LONGEST_CALL_HEADER].decode(errors="ignore")
    return "".join(filter(str.isprintable, text)), sent.get(wire.PARTY_HEADER, b"")


def _refused(fault: Fault, context: grpc.ServicerContext) -> Fault:
    """Log and return `fault` without failing the job, for a caller that may not be a party."""
    log.warning("refused a call from %s: %s", context.peer(), fault.text)
    return fault


def _host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _listen(server: grpc.Server, host: str, port: int, tls: grpc.ServerCredentials | None) -> int:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"--host {host!r} is not an address: {error}.") from None
    try:
        socket.create_server(address, family=family).close()  # gRPC would not say why it cannot
        if tls is None:
            return server.add_insecure_port(_host_port(host, port))
        return server.add_secure_port(_host_port(host, port), tls)
    except (OSError, RuntimeError) as error:
        raise Unavailable(
            f"cannot listen on {host} port {port}: {error}. Give another --host or --port; "
            "--port 0 picks a free one."
        ) from None
