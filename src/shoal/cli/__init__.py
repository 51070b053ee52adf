"""The entry point of the `shoal` command."""

import errno
import logging
import os
import signal
import sys
from typing import Any

import typer

from shoal.cli.app import app
from shoal.cli.terminal import say
from shoal.errors import InvalidArgument, ShoalError

# Click's UsageError. Typer does not export it, and some of its releases have their own Click.
_UsageError: Any = typer.BadParameter.__base__


def main() -> None:
    """Run the `shoal` command. An error that the user can fix is one line, with no traceback."""
    _fill_closed_streams()
    logging.basicConfig(format="shoal: %(message)s")
    try:
        status = app(prog_name="shoal", standalone_mode=False)
    except _UsageError as error:
        if message := error.format_message():
            say(message)
        status = error.exit_code
    except ShoalError as error:
        say(str(error))
        status = 2 if isinstance(error, InvalidArgument) else 1
    except SystemExit as exit_request:
        # Typer reports a closed pipe, as after `| head`, as a plain failure. Exit as on SIGPIPE.
        if not isinstance(exit_request.__context__, BrokenPipeError):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        status = 128 + signal.SIGPIPE
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        place = f" at {error.filename}" if error.filename else ""
        say(
            f"the disk is full{place}. Free some disk space, and try again."
            if is_full
            else str(error)
        )
        status = 1
    except (KeyboardInterrupt, typer.Abort):
        status = 128 + signal.SIGINT
    sys.exit(status)


def _fill_closed_streams() -> None:
    """Open /dev/null for each standard stream that is closed, as after a shell's `>&-`.

    Otherwise the next file to be opened would get that stream's file descriptor.
    """
    for name, mode in [("stdin", "r"), ("stdout", "w"), ("stderr", "w")]:
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
