"""The messages of Slurm's commands on stderr, each after the command's name."""

import sys

from shoal.display.escaping import escape_controls
from shoal.errors import InvalidArgument

_program = "shoal"


class UsageError(InvalidArgument):
    """A command line or a script that Slurm refuses, with the exit code that it gives."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def set_program(name: str) -> None:
    global _program
    _program = name


def say(message: str) -> None:
    """Print a message as in `srun: job 12 queued and waiting for resources`."""
    _print("", message)


def warn(message: str) -> None:
    _print("warning: ", message)


def error(message: str) -> None:
    _print("error: ", message)


def quoted(text: str) -> str:
    """Return a user's text in quotes, shortened to fit in a message."""
    return repr(text if len(text) <= 80 else text[:80] + "...")


def _print(level: str, message: str) -> None:
    lines = (f"{_program}: {level}{escape_controls(line)}\n" for line in message.split("\n"))
    print("".join(lines), end="", file=sys.stderr, flush=True)
