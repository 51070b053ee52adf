"""`shoal join`: making this machine a node of a cluster."""

import os
import sys
from contextlib import suppress

from shoal.cli.parsing import argument, command, flag
from shoal.cli.terminal import say

_TOKEN_VARIABLE = "SHOAL_JOIN_TOKEN"


@command()
@argument("address", "ADDRESS", "The controller's, from `shoal nodes invite`.")
@flag(
    "--token",
    "T",
    "The invitation, or else SHOAL_JOIN_TOKEN.",
    envvar=_TOKEN_VARIABLE,
    required=True,
)
@flag("--label", "LABEL", "The node's label.", default="")
def join(address: str, token: str, label: str) -> None:
    """Make this machine a node, until it is stopped."""
    from shoal.cli.joined_node import JoinedNode, node_directory
    from shoal.client.joining import JoinClient
    from shoal.protocol import environment
    from shoal.protocol.home import Home
    from shoal.protocol.joining import JoinToken
    from shoal.records.nodes import check_label

    client = JoinClient(address, JoinToken.parse(token), os.environ.get(environment.CA_FILE))
    check_label(label)
    _take_off_command_line(token)
    _warn_if_still_shown(token)
    os.environ.pop(_TOKEN_VARIABLE, None)  # the node's processes have no use for it
    with node_directory(Home.default()) as directory:
        JoinedNode(client, directory, label).run()


def _take_off_command_line(token: str) -> None:
    """Start again with the token in the environment, since all accounts can read a command line."""
    words = sys.orig_argv[1:]
    kept = [word for word in words if word not in ("--token", token, f"--token={token}")]
    if kept != words:
        os.execve(sys.executable, [sys.executable, *kept], os.environ | {_TOKEN_VARIABLE: token})


def _warn_if_still_shown(token: str) -> None:
    """Warn if a process that started this one, such as `sudo`, keeps the token in `ps`."""
    import psutil

    for parent in psutil.Process().parents():
        with suppress(psutil.Error):
            if any(token in word for word in parent.cmdline()):
                say(
                    f"warning: every account here can read the invitation in the command line of "
                    f"{parent.name()} (pid {parent.pid}), and run code on all nodes with it. Paste "
                    f"the line into a shell, as after `sudo -i`, or set {_TOKEN_VARIABLE}."
                )
                return
