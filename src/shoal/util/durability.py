"""Flushing files to disk, so that what was written survives a loss of power."""

import os
from pathlib import Path


def sync(path: Path) -> None:
    """Flush a file, or a directory's entries, to disk with fsync."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
