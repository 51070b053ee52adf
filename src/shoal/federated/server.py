"""The federated server's gRPC side: settings, the listening port and the request handlers."""

import math
import socket
from collections.abc import Mapping
from functools import partial
from typing import Self

import grpc

from shoal.collective.arguments import whole_number
from shoal.errors import InvalidArgument, Unavailable
from shoal.federated import wire
from shoal.federated.call_loop import Call, CallLoop, log
from shoal.federated.coordinator import RoundCoordinator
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

    It serves on a thread of its own, from when it is made until `close()`. Give `cert`, `key` and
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

        # A party's next call can overlap its last, and surplus parties are told what is wrong.
        calls = 2 * parties + 16 + self._coordinator.max_keepalives
        largest = min(self._max_message + _OVERSHOOT, wire.LARGEST_MESSAGE)
        handlers = {path: partial(self._handle, method) for method, path in wire.PATHS.items()}
        self._loop = CallLoop(
            {**handlers, f"/{wire.SERVICE}/{wire.ATTEND}": self._handle_keepalive},
            on_tick=self._coordinator.tick,
            on_stop=self._coordinator.stop,
            options=(*_OPTIONS, ("grpc.max_receive_message_length", largest)),
            max_calls=calls,
        )
        self._host = host.removeprefix("[").removesuffix("]")
        self._port = _listen(self._loop, self._host, port, tls)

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
        self._loop.stop(_STOP_GRACE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _handle_keepalive(self, call: Call) -> None:
        if self._is_outsider(call):
            call.answer(b"")
        else:
            self._coordinator.hold_keepalive(_headers(call)[1], call)

    def _handle(self, method: str, call: Call) -> None:
        call.receive(partial(self._handle_request, method, call, self._coordinator.job))

    def _handle_request(self, method: str, call: Call, job: int, message: bytes | None) -> None:
        if message is None:
            self._handle_broken_request(call, job)
            return
        request = parse(method, message)
        if isinstance(request, Fault):
            _refuse(call, request)
        elif self._bindings and (
            refusal := self._bindings.refusal(request.rank, call.auth_context())
        ):
            _refuse(call, refusal)
        else:
            description, party = _headers(call)
            self._coordinator.join(request._replace(description=description, party=party), call)

    def _handle_broken_request(self, call: Call, job: int) -> None:
        fault = Fault(
            grpc.StatusCode.ABORTED,
            f"a request from {call.peer()} broke off: that party died, or it sent far more "
            f"than the server's --max-message of {format_size(self._max_message)}.",
        )
        if self._is_outsider(call):
            _refuse(call, fault)
        else:
            self._coordinator.fail_job(job, fault)
            call.answer(fault)

    def _is_outsider(self, call: Call) -> bool:
        return self._bindings is not None and self._bindings.is_outsider(call.auth_context())


def _headers(call: Call) -> tuple[str, bytes]:
    """Return the call's description and the party's id. XGBoost's own clients send neither."""
    sent = {key: value for key, value in call.headers if isinstance(value, bytes)}
    text = sent.get(wire.CALL_HEADER, b"")[: wire.LONGEST_CALL_HEADER].decode(errors="ignore")
    return "".join(filter(str.isprintable, text)), sent.get(wire.PARTY_HEADER, b"")


def _refuse(call: Call, fault: Fault) -> None:
    """Log and send `fault` without failing the job, for a caller that may not be a party."""
    log.warning("refused a call from %s: %s", call.peer(), fault.text)
    call.answer(fault)


def _host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _listen(loop: CallLoop, host: str, port: int, tls: grpc.ServerCredentials | None) -> int:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"--host {host!r} is not an address: {error}.") from None
    try:
        socket.create_server(address, family=family).close()  # gRPC would not say why it cannot
        return loop.start(_host_port(host, port), tls)
    except OSError as error:
        raise Unavailable(
            f"cannot listen on {host} port {port}: {error}. Give another --host or --port; "
            "--port 0 picks a free one."
        ) from None
