"""`shoal nodes`, `shoal queues` and `shoal tokens`: inspecting and managing a cluster."""

from pathlib import Path
from typing import Annotated

import typer

from shoal.cli import views
from shoal.cli.commands.up import warn_of_ignored_keys
from shoal.cli.common import AsJson, connect, flag, print_json
from shoal.cli.tables import print_table
from shoal.cli.terminal import say
from shoal.protocol.api import QueueShare

nodes = typer.Typer()
tokens = typer.Typer(
    no_args_is_help=True, help="Manage the tokens that give access to the cluster."
)

NodeArgument = Annotated[str, typer.Argument(metavar="NODE", show_default=False)]
UserArgument = Annotated[str, typer.Argument(metavar="USER", show_default=False)]


@nodes.callback(invoke_without_command=True)
def list_nodes(context: typer.Context, as_json: AsJson = False) -> None:
    """List the nodes, or change one."""
    if context.invoked_subcommand is None:
        (print_json if as_json else views.print_nodes)(connect().nodes())


@nodes.command()
def label(node: NodeArgument, label: Annotated[str, typer.Argument(metavar="LABEL")]) -> None:
    """Set a node's label, or remove it with ''. Workers on the node keep running."""
    connect().label(node, label)


@nodes.command()
def drain(
    node: NodeArgument,
    force: Annotated[bool, flag("--force", help="Preempt the other jobs too.")] = False,
) -> None:
    """Start no more workers on a node. Elastic jobs leave it now, and others when they end."""
    connect().drain(node, force=force)


@nodes.command()
def resume(node: NodeArgument) -> None:
    """Let a drained node run workers again."""
    connect().resume(node)


def queues(
    config: Annotated[
        Path | None, flag(metavar="FILE", help="Check this config, without a controller.")
    ] = None,
    label: Annotated[
        str, flag("--label", metavar="LABEL", help="Shares of the nodes with this label.")
    ] = "",
    as_json: AsJson = False,
) -> None:
    """List the queues, with their shares and what they use."""
    found = connect().queues(label) if config is None else _queues_in_config(config, label)
    if as_json:
        print_json(found)
    else:
        views.print_queues(found, with_usage=config is None)


@tokens.command()
def add(
    user: UserArgument,
    admin: Annotated[bool, flag("--admin", help="May manage the cluster and all jobs.")] = False,
) -> None:
    """Print a new token for a user to set as SHOAL_TOKEN. It cannot be shown again."""
    print(connect().add_token(user, admin=admin))


@tokens.command()
def revoke(user: UserArgument) -> None:
    """Revoke all of a user's tokens. Their jobs keep running."""
    connect().revoke_tokens(user)
    say(f"{user}'s tokens are revoked")


@tokens.command("list")
def list_users(as_json: AsJson = False) -> None:
    """List the users who have a token."""
    users = connect().users()
    if as_json:
        print_json(users)
    else:
        rows = [(user.name, user.tokens, "yes" if user.is_admin else "no") for user in users]
        print_table(["user", "tokens", "admin"], rows)


def _queues_in_config(path: Path, label: str) -> list[QueueShare]:
    """Return the queues' shares under the config file at `path`, without a controller."""
    from shoal.config import load_config
    from shoal.controller.api.queue_shares import queue_shares
    from shoal.engines.machine import or_this_machine
    from shoal.scheduler import Scheduler

    config = load_config(path)
    warn_of_ignored_keys(config.ignored)
    scheduler = Scheduler(config.policy)
    for node in or_this_machine(config.nodes):
        scheduler.set_node(node, usable=True)
    return queue_shares(scheduler, label)
