"""`shoal federated serve` and `shoal federated certs`."""

import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shoal.cli.parsing import (
    PATH,
    PORT,
    IntegerRange,
    argument,
    flag,
    group,
    switch,
)
from shoal.cli.terminal import say
from shoal.errors import InvalidArgument, Unavailable
from shoal.util.units import parse_duration, parse_size

_PARTIES = flag(
    "--parties", "N", "The number of parties.", type=IntegerRange(1, 1024), required=True
)


@group()
def federated() -> None:
    """Train among parties that cannot share rows."""


@federated.command()
@_PARTIES
@flag("--port", "P", "0 picks a free one.", type=PORT, default=9091, show_default=True)
@flag("--host", "H", "0.0.0.0 serves every interface.", default="127.0.0.1", show_default=True)
@flag("--cert", "FILE", "The server's PEM certificate.", type=PATH)
@flag("--key", "FILE", "The certificate's key.", type=PATH)
@flag("--client-ca", "FILE", "The CA that signed the parties' certificates.", type=PATH)
@switch("--insecure", "Serve anybody, without TLS.")
@flag(
    "--tie", "RANK=NAME", "Reserve a rank for the certificate with this common name.", multiple=True
)
@flag(
    "--round-timeout",
    "TIME",
    "How long a round waits for its last party.",
    default="10m",
    show_default=True,
)
@flag(
    "--max-message",
    "SIZE",
    "The largest request or reply, up to 2GiB.",
    default="1GiB",
    show_default=True,
)
def serve(
    parties: int,
    port: int,
    host: str,
    cert: Path | None,
    key: Path | None,
    client_ca: Path | None,
    insecure: bool,
    tie: tuple[str, ...],
    round_timeout: str,
    max_message: str,
) -> None:
    """Run a federated server for XGBoost's or shoal's parties, for one job after another."""
    # Block the signals first: threads inherit the mask, and importing NumPy starts some.
    stop_signals = {signal.SIGINT, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals)
    with _requiring_federated_extra():
        from shoal.federated.server import FederatedServer

    logging.getLogger("shoal").setLevel(logging.INFO)
    with FederatedServer(
        parties,
        port,
        host,
        cert=cert,
        key=key,
        client_ca=client_ca,
        insecure=insecure,
        ties=_parse_ties(tie),
        round_timeout=parse_duration(round_timeout),
        max_message=parse_size(max_message),
    ) as server:
        if insecure:
            say("without TLS, whoever reaches this port can take part, and can read the traffic")
        print(f"the federated server is up at {server.address}", flush=True)
        signal.sigwait(stop_signals)


@federated.command()
@argument("directory", "DIR", "A new directory for the files.", type=PATH)
@_PARTIES
@flag("--host", "H", "The server's name or address. May repeat. Default: loopback.", multiple=True)
@flag(
    "--days",
    "D",
    "How long they are valid.",
    type=IntegerRange(1, 36500),
    default=365,
    show_default=True,
)
def certs(directory: Path, parties: int, host: tuple[str, ...], days: int) -> None:
    """Make a CA, a bundle for the server, and a bundle for each party, tied to its rank."""
    with _requiring_federated_extra():
        from shoal.federated.certificates import write_bundles

    hosts = list(host) or ["localhost", "127.0.0.1"]
    write_bundles(directory, parties, hosts, days)
    print(f"{directory / 'ca'}: the authority, whose key nobody else should have")
    print(f"{directory / 'server'}: for the server at {', '.join(hosts)}")
    for rank in range(parties):
        print(f"{directory / f'party-{rank}'}: for rank {rank} alone")


def _parse_ties(texts: tuple[str, ...]) -> dict[int, str]:
    """Parse the `--tie RANK=NAME` flags into a certificate's common name for each rank."""
    ties: dict[int, str] = {}
    for text in texts:
        rank, _, name = (part.strip() for part in text.partition("="))
        if not (rank.isdecimal() and len(rank) < 10 and name):
            raise InvalidArgument(f"--tie {text!r} is not RANK=NAME. Write it like 0=hospital-a.")
        if ties.setdefault(int(rank), name) != name:
            raise InvalidArgument(f"--tie gives rank {rank} two names. Keep one.")
    return ties


@contextmanager
def _requiring_federated_extra() -> Iterator[None]:
    """Turn a failed import into an error that says to install the `federated` extra."""
    try:
        yield
    except ImportError as error:
        raise Unavailable(
            f"this needs the federated extra ({error}). "
            'In shoal\'s directory: pip install ".[federated]"'
        ) from None
