"""`shoal federated serve` and `shoal federated certs`."""

import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from shoal.cli.common import flag
from shoal.cli.terminal import say
from shoal.errors import InvalidArgument, Unavailable
from shoal.util.units import parse_duration, parse_size

commands = typer.Typer(no_args_is_help=True, help="Train among parties that cannot share rows.")

Parties = Annotated[
    int,
    typer.Option(metavar="N", min=1, max=1024, help="The number of parties.", show_default=False),
]


@commands.command()
def serve(
    parties: Parties,
    port: Annotated[
        int, typer.Option(metavar="P", min=0, max=65535, help="0 picks a free one.")
    ] = 9091,
    host: Annotated[
        str, typer.Option(metavar="H", help="0.0.0.0 serves every interface.")
    ] = "127.0.0.1",
    cert: Annotated[Path | None, flag(metavar="FILE", help="The server's PEM certificate.")] = None,
    key: Annotated[Path | None, flag(metavar="FILE", help="The certificate's key.")] = None,
    client_ca: Annotated[
        Path | None, flag(metavar="FILE", help="The CA that signed the parties' certificates.")
    ] = None,
    insecure: Annotated[bool, flag("--insecure", help="Serve anybody, without TLS.")] = False,
    tie: Annotated[
        list[str] | None,
        flag(metavar="RANK=NAME", help="Reserve a rank for the certificate with this common name."),
    ] = None,
    round_timeout: Annotated[
        str, typer.Option(metavar="TIME", help="How long a round waits for its last party.")
    ] = "10m",
    max_message: Annotated[
        str, typer.Option(metavar="SIZE", help="The largest request or reply, up to 2GiB.")
    ] = "1GiB",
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
        ties=_parse_ties(tie or []),
        round_timeout=parse_duration(round_timeout),
        max_message=parse_size(max_message),
    ) as server:
        if insecure:
            say("without TLS, whoever reaches this port can take part, and can read the traffic")
        print(f"the federated server is up at {server.address}", flush=True)
        signal.sigwait(stop_signals)


@commands.command()
def certs(
    directory: Annotated[
        Path,
        typer.Argument(metavar="DIR", help="A new directory for the files.", show_default=False),
    ],
    parties: Parties,
    host: Annotated[
        list[str] | None,
        flag(metavar="H", help="The server's name or address. May repeat. Default: loopback."),
    ] = None,
    days: Annotated[
        int, typer.Option(metavar="D", min=1, max=36500, help="How long they are valid.")
    ] = 365,
) -> None:
    """Make a CA, a bundle for the server, and a bundle for each party, tied to its rank."""
    with _requiring_federated_extra():
        from shoal.federated.certificates import write_bundles

    hosts = host or ["localhost", "127.0.0.1"]
    write_bundles(directory, parties, hosts, days)
    print(f"{directory / 'ca'}: the authority, whose key nobody else should have")
    print(f"{directory / 'server'}: for the server at {', '.join(hosts)}")
    for rank in range(parties):
        print(f"{directory / f'party-{rank}'}: for rank {rank} alone")


def _parse_ties(texts: list[str]) -> dict[int, str]:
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
