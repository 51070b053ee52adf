"""The entry point of Slurm's commands, which the scripts of `shoal slurm install` call."""

import gc
import logging
import os
import signal
import sys
from contextlib import suppress
from importlib import import_module

from shoal.cli.streams import OutputError, prepare_streams
from shoal.compat.slurm import messages
from shoal.errors import ShoalError
from shoal.util.limits import explain_limit


def main(name: str) -> None:
    """Run the command `name`. An error that the user can fix is printed with no traceback."""
    prepare_streams()
    _undo_locale_coercion()
    messages.set_program(name)
    logging.basicConfig(format=f"{name}: %(message)s")
    try:
        status = import_module(f"shoal.compat.slurm.commands.{name}").main(sys.argv[1:])
        sys.stdout.flush()
    except (Exception, KeyboardInterrupt) as error:
        status = 1
        with suppress(OutputError):
            status = _report(error)
            sys.stdout.flush()
    gc.freeze()  # spares Python's last collections
    sys.exit(status)


def _undo_locale_coercion() -> None:
    """Take back the LC_CTYPE that Python sets in the C locale, which a job would inherit."""
    with suppress(OSError), open("/proc/self/environ", "rb") as file:
        given = [entry for entry in file.read().split(b"\0") if entry.startswith(b"LC_CTYPE=")]
        os.environ.pop("LC_CTYPE", None)
        if given:
            os.environb[b"LC_CTYPE"] = given[0].partition(b"=")[2]


def _report(error: BaseException) -> int:
    """Print the error that ended a command, and return the exit code. A bug is raised again."""
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT
    cause = error.cause if isinstance(error, OutputError) else error
    if isinstance(cause, BrokenPipeError):
        return 128 + signal.SIGPIPE  # the reader has left, as after `| head`
    if message := explain_limit(error):
        messages.error(message)
    elif isinstance(error, ShoalError | OSError | OutputError):
        messages.error(str(error))
    else:
        raise error
    return error.exit_code if isinstance(error, messages.UsageError) else 1
