"""`shoal join`: making this machine a node of a cluster."""

import os

from shoal.cli.parsing import argument, command, flag


@command()
@argument("address", "ADDRESS", "The controller's, from `shoal nodes invite`.")
@flag(
    "--token",
    "T",
    "The invitation, or else SHOAL_JOIN_TOKEN.",
    envvar="SHOAL_JOIN_TOKEN",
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

    os.environ.pop("SHOAL_JOIN_TOKEN", None)  # the node's processes have no use for it
    client = JoinClient(address, JoinToken.parse(token), os.environ.get(environment.CA_FILE))
    check_label(label)
    with node_directory(Home.default()) as directory:
        JoinedNode(client, directory, label).run()
