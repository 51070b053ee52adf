"""One-line warnings from shoal on the stderr of a user's script."""

import sys


def warn(message: str) -> None:
    sys.stderr.write(f"shoal: {message}\n")
