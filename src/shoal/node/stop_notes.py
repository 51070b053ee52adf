"""Appending a line to a batch job's own output file when the job is stopped."""

import os
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from shoal.protocol.codec import decode
from shoal.records.batch import StopNotes


def write(scratch: Path, why: str, otherwise: str = "") -> None:
    """Append the line that the job's command has left for this reason, or else `otherwise`."""
    with suppress(OSError, ValueError):
        notes = decode((scratch / StopNotes.FILE).read_bytes(), StopNotes)
        if line := notes.lines.get(why, otherwise):
            line = line.replace("{time}", datetime.now().isoformat(timespec="seconds"))
            # Opening a named pipe that nobody reads would wait for ever.
            with open(os.open(notes.path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK), "wb") as file:
                file.write(f"{line}\n".encode())
