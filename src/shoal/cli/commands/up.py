"""`shoal up` and `shoal reload`: starting a controller, and applying its changed config."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from shoal.cli.common import connect, flag
from shoal.cli.terminal import say
from shoal.errors import InvalidArgument
from shoal.util.units import counted

DEFAULT_PORT = 7420


def up(
    config: Annotated[
        Path | None, flag(metavar="FILE", help="shoal's TOML, or YARN's capacity-scheduler.xml.")
    ] = None,
    port: Annotated[
        int, typer.Option(metavar="P", min=0, max=65535, help="0 picks a free one.")
    ] = DEFAULT_PORT,
    host: Annotated[
        str, typer.Option(metavar="H", help="Any but loopback needs TLS or --insecure.")
    ] = "127.0.0.1",
    ray: Annotated[
        str | None, flag(metavar="ADDRESS", help="Use this Ray cluster's nodes: HOST:PORT or auto.")
    ] = None,
    autoscaling: Annotated[
        bool, flag("--autoscaling", help="Ray adds nodes: queue jobs that fit no current node.")
    ] = False,
    cert: Annotated[Path | None, flag(metavar="FILE", help="A PEM certificate, for TLS.")] = None,
    key: Annotated[Path | None, flag(metavar="FILE", help="The certificate's key.")] = None,
    insecure: Annotated[bool, flag("--insecure", help="Serve the network without TLS.")] = False,
    public_url: Annotated[
        str | None, flag(metavar="URL", help="Its address behind a proxy, with any path.")
    ] = None,
) -> None:
    """Run a controller in the foreground, for a team to share."""
    import asyncio

    from shoal.config import load_config
    from shoal.controller.server import serve
    from shoal.controller.web.listening import ListenOptions
    from shoal.controller.web.public_url import PublicUrl
    from shoal.protocol.home import Home

    if autoscaling and ray is None:
        raise InvalidArgument("--autoscaling needs --ray: only Ray can add nodes.")
    public = None if public_url is None else PublicUrl.parse(public_url)
    settings = load_config(config)
    warn_of_ignored_keys(settings.ignored)
    logging.getLogger("shoal").setLevel(logging.INFO)
    home = Home.default()
    listening = ListenOptions(
        host=host, port=port, cert=cert, key=key, insecure=insecure, public=public
    )

    def announce(url: str) -> None:
        say(f"its state is in {home.root}. Sign in to the dashboard with the token in {home.token}")
        if public_url:
            say(f"its public address is {public_url}")
        print(f"shoal is up at {url}", flush=True)

    path = config and config.absolute()
    asyncio.run(serve(home, path, settings, listening, ray, autoscaling, announce))


def reload() -> None:
    """Apply the changed config file, without stopping jobs."""
    warn_of_ignored_keys(connect().reload())
    say("the config is reloaded")


def warn_of_ignored_keys(keys: Sequence[str]) -> None:
    if keys:
        say("\n  ".join([f"ignored {counted(len(keys), 'key')} that shoal has no use for:", *keys]))
