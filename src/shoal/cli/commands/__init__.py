"""The subcommands of `shoal`: their list, and one module for each group of them.

To add one, write a function with Typer's annotations, or a `typer.Typer` for a command that has
subcommands, and list it here. Only the module of the command that runs is imported. Scripts call
commands in loops, so a module imports slow libraries inside the functions that need them.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Subcommand(NamedTuple):
    """Where a subcommand is defined, and the keywords with which Typer registers it."""

    module: str
    attribute: str
    settings: Mapping[str, Any] = {}


# Flags after the first word of the job's command belong to that command, even without `--`.
_TAKES_A_COMMAND = {"context_settings": {"allow_interspersed_args": False}}
# The function reads `context.args` itself, as when it imitates another system's command.
_PARSES_ITS_OWN = {
    "add_help_option": False,
    "context_settings": {"ignore_unknown_options": True, "allow_extra_args": True},
}
_CLUSTER = {"rich_help_panel": "The cluster"}

# In the order of `--help`.
SUBCOMMANDS = {
    "run": Subcommand("run", "run", _TAKES_A_COMMAND),
    "submit": Subcommand("jobs", "submit", _TAKES_A_COMMAND),
    "jobs": Subcommand("jobs", "jobs"),
    "status": Subcommand("jobs", "status"),
    "why": Subcommand("jobs", "why"),
    "events": Subcommand("jobs", "events"),
    "logs": Subcommand("jobs", "logs"),
    "wait": Subcommand("jobs", "wait"),
    "cancel": Subcommand("jobs", "cancel"),
    "signal": Subcommand("jobs", "signal"),
    "up": Subcommand("up", "up", _CLUSTER),
    "reload": Subcommand("up", "reload", _CLUSTER),
    "queues": Subcommand("cluster", "queues", _CLUSTER),
    "usage": Subcommand("history", "usage", _CLUSTER),
    "export": Subcommand("history", "export", _CLUSTER),
    "simulate": Subcommand("simulate", "simulate", _CLUSTER),
    "dshell": Subcommand("dshell", "dshell", _PARSES_ITS_OWN),
    "nodes": Subcommand("cluster", "nodes", _CLUSTER),
    "tokens": Subcommand("cluster", "tokens", _CLUSTER),
    "federated": Subcommand("federated", "commands"),
}
