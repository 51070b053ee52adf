"""A pseudo-terminal, and the rows that its output leaves on a screen."""

import os
import pty
import threading
from contextlib import contextmanager, suppress


@contextmanager
def terminal():
    """Yield a pseudo-terminal's file descriptor, and a buffer of all that is written to it."""
    ours, theirs = pty.openpty()
    shown = bytearray()

    def read():
        with suppress(OSError):
            while data := os.read(ours, 4096):
                shown.extend(data)

    reader = threading.Thread(target=read)
    reader.start()
    try:
        yield theirs, shown
    finally:
        os.close(theirs)
        reader.join()
        os.close(ours)


def rows(shown):
    """Return the rows that are not blank, after each carriage return has had its effect."""
    found = []
    for line in shown.decode().split("\n"):
        row = ""
        for drawing in line.split("\r"):
            row = drawing + row[len(drawing) :]
        found.append(row.rstrip())
    return list(filter(None, found))
