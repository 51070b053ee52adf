"""The messages that say why a worker's or an exec's command could not start."""

import os

from shoal.errors import ShoalError
from shoal.node import limits
from shoal.protocol.messages import Launch


def explain(error: Exception, launch: Launch) -> str:
    """Return a message that says why a worker's command could not start, with the remedy."""
    program = launch.command[0]
    if isinstance(error, ShoalError):
        return f"could not start: {error}"
    if limits.is_out_of_processes(error):
        return f"could not start on its node: {limits.too_few_processes(limits.job_size(launch))}"
    if isinstance(error, PermissionError) and _is_forbidden(launch.directory):
        return (
            f"could not start in the directory {launch.directory!r}: {error.strerror}. "
            f"Choose one that {launch.user or 'the account of its node'} may enter"
        )
    if not os.path.isdir(launch.directory):
        # A batch job cannot ship its directory.
        is_shippable = not launch.is_batch
        return (
            f"could not start: the directory {launch.directory!r} does not exist on its node. "
            + ("Send it there with --ship" if is_shippable else "Choose one that every node has")
        )
    real = os.path.realpath(os.path.join(launch.directory, program)) if "\0" not in program else ""
    if isinstance(error, FileNotFoundError) and " " in program:
        remedy = "no such command. Commands run without a shell; for one, write: sh -c 'LINE'"
    elif os.path.isfile(os.path.join(launch.directory, program)) and "/" not in program:
        remedy = f"no such command. Write ./{program}, or name its interpreter first"
    elif isinstance(error, FileNotFoundError):
        remedy = "command not found. Check its spelling, its #! line and your PATH"
    elif isinstance(error, PermissionError) and _is_forbidden(os.path.dirname(real)):
        remedy = f"{error.strerror}. It lies in a folder that the job's account may not enter"
    elif isinstance(error, OSError):
        remedy = f"{error.strerror}. Check that it is executable, or name its interpreter first"
    else:
        remedy = str(error)
    return f"could not start {program!r}: {remedy}"


def _is_forbidden(directory: str) -> bool:
    """Return whether it is for lack of permission that this process cannot enter a directory."""
    try:
        os.stat(os.path.join(directory, "."))
    except OSError as error:
        return isinstance(error, PermissionError)
    return False
