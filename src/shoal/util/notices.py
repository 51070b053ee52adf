"""One-line warnings from shoal on the stderr of a user's script."""

import sys
from contextlib import suppress


def warn(message: str) -> None:
    """Write a warning, unless stderr is closed or full, which must not end the script."""
    if sys.stderr is not None:
        with suppress(OSError, ValueError):
            sys.stderr.write(f"shoal: {message}\n")
