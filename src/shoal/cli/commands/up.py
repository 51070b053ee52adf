"""`shoal up`, `reload`, `backup` and `dashboard`: running a controller, and reaching its pages."""

import logging
from collections.abc import Sequence
from pathlib import Path

from shoal.cli.common import connect
from shoal.cli.parsing import PATH, PORT, argument, command, flag, switch
from shoal.cli.terminal import say
from shoal.errors import InvalidArgument
from shoal.util.units import counted

DEFAULT_PORT = 7420


@command()
@flag("--config", "FILE", "shoal's TOML, or YARN's capacity-scheduler.xml.", type=PATH)
@flag("--port", "P", "0 picks a free one.", type=PORT, default=DEFAULT_PORT, show_default=True)
@flag(
    "--host",
    "H",
    "Any but loopback needs TLS or --insecure.",
    default="127.0.0.1",
    show_default=True,
)
@flag("--socket", "PATH", "Also listen here, where local users need no token.", type=PATH)
@flag("--ray", "ADDRESS", "Ray's nodes: new, auto or a head's HOST:PORT.")
@switch("--autoscaling", "Ray adds nodes: queue jobs that fit no current node.")
@flag("--cert", "FILE", "A PEM certificate, for TLS.", type=PATH)
@flag("--key", "FILE", "The certificate's key.", type=PATH)
@switch("--insecure", "Serve the network without TLS.")
@flag("--public-url", "URL", "Its address behind a proxy, with any path.")
def up(
    config: Path | None,
    port: int,
    host: str,
    socket: Path | None,
    ray: str | None,
    autoscaling: bool,
    cert: Path | None,
    key: Path | None,
    insecure: bool,
    public_url: str | None,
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
        host=host,
        port=port,
        cert=cert,
        key=key,
        insecure=insecure,
        public=public,
        public_url=public_url,
        unix_socket=socket and socket.absolute(),
    )

    def announce(url: str) -> None:
        say(f"its state is in {home.root}. Sign in to the dashboard with the token in {home.token}")
        if socket:
            say(f"on this machine, SHOAL_ADDRESS=unix:{listening.unix_socket} needs no token")
        if socket and not settings.policy.run_as_user:
            say(
                "warning: every account that can reach the socket can run jobs as the agents' "
                "account, and so read the admin's token. Set run_as_user = true under [security], "
                "or close the socket's directory to others."
            )
        if public_url:
            say(f"its public address is {public_url}")
        print(f"shoal is up at {url}", flush=True)

    path = config and config.absolute()
    asyncio.run(serve(home, path, settings, listening, ray, autoscaling, announce))


@command()
def reload() -> None:
    """Apply the changed config file, without stopping jobs."""
    warn_of_ignored_keys(connect().reload())
    say("the config is reloaded")


@command()
@argument("directory", "DIR", "A new directory, which can then serve as SHOAL_HOME.", type=PATH)
def backup(directory: Path) -> None:
    """Copy the controller's state, whether or not it is running."""
    from shoal.controller.storage.backup import back_up
    from shoal.protocol.home import Home

    home = Home.default()
    back_up(home, directory.absolute())
    say(f"{home.root} is backed up in {directory}")


@command()
def dashboard() -> None:
    """Print a code that signs a user of --socket in to the dashboard."""
    from shoal.client.connection import ApiConnection

    answer = ApiConnection().call("POST", "/sign-in-codes", dict[str, str])
    say(f"open {answer['url']}, and give this as your token. It works once, within 10 minutes.")
    print(answer["code"])


def warn_of_ignored_keys(keys: Sequence[str]) -> None:
    if keys:
        say("\n  ".join([f"ignored {counted(len(keys), 'key')} that shoal has no use for:", *keys]))
