"""Writing text that is safe for a terminal, and shoal's own messages."""

import sys
from contextlib import suppress

from shoal.cli.streams import OutputError

_CONTROL_CHARACTERS = {
    code: f"\\x{code:02x}" for code in [*range(0x20), *range(0x7F, 0xA0)] if code != 0x09
} | {
    # These break a line, or change the direction of its text.
    code: f"\\u{code:04x}"
    for code in [*range(0x2028, 0x202F), *range(0x2066, 0x206A)]
}


def escape_controls(text: str) -> str:
    """Return `text` with its control characters escaped, so that a terminal cannot act on them.

    Characters that the locale lacks are escaped too, so the result has the width that is printed.
    """
    encoding = sys.stdout.encoding
    return text.translate(_CONTROL_CHARACTERS).encode(encoding, "backslashreplace").decode(encoding)


def say(message: str) -> None:
    """Print one of shoal's own messages to stderr, after `shoal: `, if stderr is writable."""
    lines = "\n".join(escape_controls(line) for line in message.splitlines())
    with suppress(OutputError):
        print(f"shoal: {lines}", file=sys.stderr, flush=True)
