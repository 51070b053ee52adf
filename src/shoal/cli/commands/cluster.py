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
from shoal.cli.terminal import escape_controls, say
from shoal.display.descriptions import percent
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
@flag("--reason", "TEXT", "Why, for all users to see until it is resumed.", default="")
def drain(node: str, force: bool, reason: str) -> None:
    """Start no more workers on a node. Elastic jobs leave it now, and others when they end."""
    connect().drain(node, force=force, reason=reason)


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
@flag("--label", "LABEL", "Only the nodes with this label, or with '' those without one.")
@JSON
def queues(config: Path | None, label: str | None, as_json: bool) -> None:
    """List the queues, with their shares and what they use, in a part for each node label."""
    asked = label or ""
    found = connect().queues(asked) if config is None else _queues_in_config(config, asked)
    if as_json:
        print_json(found)
        return
    _print_queues(found, with_usage=config is None)
    labelled = [share for queue in found for share in queue.labelled] if label is None else []
    for other in sorted({share.label for share in labelled}):
        print(f"\nOn the nodes labelled {escape_controls(other)}:")
        _print_queues([each for each in labelled if each.label == other], with_usage=config is None)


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


def _print_queues(queues: list[QueueShare], *, with_usage: bool) -> None:
    header = ["queue", "state", "guaranteed", "maximum", "used", "running", "waiting"]
    rows = [
        [
            queue.name,
            "stopped" if queue.stopped else "open",
            *map(percent, (queue.guaranteed, queue.maximum, queue.used)),
            queue.running_jobs,
            queue.waiting_jobs,
        ]
        for queue in queues
    ]
    columns = slice(None if with_usage else header.index("used"))
    print_table(header[columns], [row[columns] for row in rows])


def _queues_in_config(path: Path, label: str) -> list[QueueShare]:
    """Return the queues' shares under the config file at `path`, without a controller."""
    from shoal.config import load_config
    from shoal.controller.api.queue_shares import with_labelled_shares
    from shoal.engines.machine import or_this_machine
    from shoal.scheduler import Scheduler

    config = load_config(path)
    warn_of_ignored_keys(config.ignored)
    scheduler = Scheduler(config.policy)
    for node in or_this_machine(config.nodes):
        scheduler.set_node(node, usable=True)
    return with_labelled_shares(scheduler, label)
