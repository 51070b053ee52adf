"""Flags, arguments and helpers that several subcommands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shoal.protocol.codec import encode

if TYPE_CHECKING:
    from shoal.client import Client


def flag(*names: str, metavar: str | None = None, help: str) -> Any:
    """Return a Typer option whose default is not shown in `--help`."""
    return typer.Option(*names, metavar=metavar, help=help, show_default=False)


JobArgument = Annotated[
    str, typer.Argument(metavar="JOB", help="The job's id.", show_default=False)
]
Ship = Annotated[Path | None, flag(metavar="DIR", help="Upload this directory, and run in it.")]
AsJson = Annotated[bool, flag("--json", help="Print JSON.")]


def connect() -> "Client":
    """Return a client for the controller at SHOAL_ADDRESS, or else the one in SHOAL_HOME."""
    from shoal.client import Client  # slow to load, and an embedded `shoal run` has no use for it

    return Client()


def print_json(record: object) -> None:
    print(encode(record).decode())
