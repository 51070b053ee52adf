"""Flags, arguments and helpers that several subcommands share."""

from typing import TYPE_CHECKING

from shoal.cli.parsing import PATH, argument, flag, switch
from shoal.protocol.codec import encode

if TYPE_CHECKING:
    from shoal.client import Client

JOB = argument("job", "JOB", "The job's id.")
SHIP = flag("--ship", "DIR", "Upload this directory, and run in it.", type=PATH)
JSON = switch("--json as_json", "Print JSON.")


def connect() -> "Client":
    """Return a client for the controller at SHOAL_ADDRESS, or else the one in SHOAL_HOME."""
    from shoal.client import Client  # slow to load, and an embedded `shoal run` has no use for it

    return Client()


def print_json(record: object) -> None:
    print(encode(record).decode())
