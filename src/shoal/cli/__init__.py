"""The `shoal` command."""

import os
import signal
import sys

import typer

from shoal.cli.app import app
from shoal.cli.terminal import say
from shoal.errors import InvalidArgument, ShoalError


def main() -> None:
    """Run a command. Whatever the user can mend is reported in one line, without a traceback."""
    try:
        status = app(prog_name="shoal", standalone_mode=False)
    except typer.TyperException as error:
        if message := error.format_message():
            say(message)
        status = error.exit_code
    except ShoalError as error:
        say(str(error))
        status = 2 if isinstance(error, InvalidArgument) else 1
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    except OSError as error:
        say(str(error))
        status = 1
    except (KeyboardInterrupt, typer.Abort):
        status = 128 + signal.SIGINT
    sys.exit(status)
