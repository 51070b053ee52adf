"""The entry point of the `shoal` command."""

import gc
import logging
import signal
import sys
from contextlib import suppress
from typing import Any

from shoal.cli.streams import OutputError, prepare_streams
from shoal.cli.terminal import say
from shoal.errors import InvalidArgument, ShoalError
from shoal.util.limits import explain_limit, remedy_for


def main() -> None:
    """Run the `shoal` command. An error that the user can fix is one line, with no traceback."""
    prepare_streams()
    handler = logging.StreamHandler()
    handler.setFormatter(_LogFormatter("shoal: %(message)s"))
    logging.basicConfig(handlers=[handler])
    try:
        status = _run_command()
        sys.stdout.flush()
    except (Exception, KeyboardInterrupt) as error:
        status = _report(error)
        with suppress(OutputError):
            sys.stdout.flush()
    # Python's last collections would walk every imported module, for a seventh of a command's time.
    gc.freeze()
    sys.exit(status)


def _run_command() -> int:
    # Loaded here, so that Ctrl-C or a lack of memory during the imports is reported like any other.
    from shoal.cli.app import run

    return run(sys.argv[1:])


def _report(error: BaseException) -> int:
    """Print the error that ended a command, and return the exit code. A bug is raised again."""
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT
    if isinstance(error, OutputError):
        if isinstance(error.cause, BrokenPipeError):
            return 128 + signal.SIGPIPE  # the reader has left, as after `| head`
        say(f"{error}. {remedy_for(error.cause)}".strip())
    elif message := explain_limit(error):
        say(message)
    elif isinstance(error, ShoalError | OSError):
        say(str(error))
    else:
        raise error
    return 2 if isinstance(error, InvalidArgument) else 1


class _LogFormatter(logging.Formatter):
    """Formats log records, with a remedy in place of the traceback of an error from a limit."""

    def formatException(self, ei: Any) -> str:
        return explain_limit(ei[1]) or super().formatException(ei)
