"""Writing text that is safe for a terminal, and shoal's own messages."""

import sys
from contextlib import suppress

from shoal.cli.streams import OutputError
from shoal.display.escaping import escape_controls

__all__ = ["escape_controls", "say"]


def say(message: str) -> None:
    """Print one of shoal's own messages to stderr, after `shoal: `, if stderr is writable."""
    lines = "\n".join(escape_controls(line) for line in message.splitlines())
    with suppress(OutputError):
        print(f"shoal: {lines}", file=sys.stderr, flush=True)
