"""`shoal nodes`, `shoal queues` and `shoal tokens`: inspecting and managing a cluster."""

import shlex
from datetime import datetime
from pathlib import Path

import click

from shoal.cli import views
from shoal.cli.commands.up import warn_of_ignored_keys
from shoal.cli.common import JSON, connect, print_json
from shoal.cli.parsing import PATH, argument, command, flag, group, switch
from shoal.cli.tables import print_table
from shoal.cli.terminal import say
from shoal.protocol.api import QueueShare
from shoal.util.units import format_duration, parse_duration

_NODE = argument("node", "NODE")
_USER = argument("user", "USER")


@group(invoke_without_command=True)
@JSON
@click.pass_context
def nodes(context: click.Context, as_json: bool) -> None:
    """List the nodes, or change one."""
    if context.invoked_subcommand is None:
        (print_json if as_json else views.print_nodes)(connect().nodes())


@nodes.command()
@_NODE
@argument("label", "LABEL")
def label(node: str, label: str) -> None:
    """Set a node's label, or remove it with ''. Workers on the node keep running."""
    connect().label(node, label)


@nodes.command()
@_NODE
@switch("--force", "Preempt the other jobs too.")
def drain(node: str, force: bool) -> None:
    """Start no more workers on a node. Elastic jobs leave it now, and others when they end."""
    connect().drain(node, force=force)


@nodes.command()
@_NODE
def resume(node: str) -> None:
    """Let a drained node run workers again."""
    connect().resume(node)


@nodes.command()
@flag("--expires", "DURATION", "How long new machines can use it.", default="1d", show_default=True)
@JSON
def invite(expires: str, as_json: bool) -> None:
    """Print the `shoal join` line to paste on other machines."""
    seconds = parse_duration(expires)
    made = connect().invite(seconds)
    if as_json:
        print_json(made)
        return
    print(shlex.join(["shoal", "join", made.address, "--token", made.token]), flush=True)
    say(f"invitation {made.id} lasts for {format_duration(seconds)}. Keep it secret.")
    if made.is_local:
        say("it works on this machine only. For others, give `shoal up` a --host that they reach.")


@nodes.command()
@JSON
def invitations(as_json: bool) -> None:
    """List the invitations, and the nodes that joined with each."""
    found = connect().invitations()
    if as_json:
        print_json(found)
        return
    rows = [
        (
            each.id,
            each.state,
            each.created_by,
            f"{datetime.fromtimestamp(each.expires):%Y-%m-%d %H:%M}",
            " ".join(each.nodes),
        )
        for each in found
    ]
    print_table(["id", "state", "by", "expires", "nodes"], rows)


@nodes.command("revoke")
@argument("invitation", "INVITATION", "Its id, or its token.")
def revoke_invitation(invitation: str) -> None:
    """Let no machine join with an invitation. Nodes that are in the cluster stay."""
    connect().revoke_invitation(invitation)
    say("the invitation is revoked")


@command()
@flag("--config", "FILE", "Check this config, without a controller.", type=PATH)
@flag("--label", "LABEL", "Shares of the nodes with this label.", default="")
@JSON
def queues(config: Path | None, label: str, as_json: bool) -> None:
    """List the queues, with their shares and what they use."""
    found = connect().queues(label) if config is None else _queues_in_config(config, label)
    if as_json:
        print_json(found)
    else:
        views.print_queues(found, with_usage=config is None)


@group()
def tokens() -> None:
    """Manage the tokens that give access to the cluster."""


@tokens.command()
@_USER
@switch("--admin", "May manage the cluster and all jobs.")
def add(user: str, admin: bool) -> None:
    """Print a new token for a user to set as SHOAL_TOKEN. It cannot be shown again."""
    print(connect().add_token(user, admin=admin))


@tokens.command()
@_USER
def revoke(user: str) -> None:
    """Revoke all of a user's tokens. Their jobs keep running."""
    connect().revoke_tokens(user)
    say(f"{user}'s tokens are revoked")


@tokens.command("list")
@JSON
def list_users(as_json: bool) -> None:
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
