"""Standard streams that write all that they are given, in any locale and to any kind of file."""

import io
import os
import select
import sys
from typing import Any, TextIO


class OutputError(Exception):
    """Stdout or stderr cannot be written.

    It is no OSError, which Rich would turn into an exit code of its own.
    """

    def __init__(self, stream: str, cause: OSError) -> None:
        super().__init__(f"cannot write to {stream}: {cause.strerror}")
        self.cause = cause


class _WholeWrites(io.FileIO):
    """An unbuffered file whose `write` returns only when all of the data is written.

    It waits even if the descriptor is non-blocking. That flag is shared with other processes, so
    they may set it at any time, and clearing it could break them.
    """

    def write(self, data: Any, /) -> int:
        whole = left = memoryview(data).cast("B")
        try:
            while left:
                if (written := super().write(left)) is None:
                    select.select([], [self], [])
                else:
                    left = left[written:]
        except OSError as error:
            raise OutputError("stdout" if self.fileno() == 1 else "stderr", error) from None
        return len(whole)


def prepare_streams() -> None:
    """Make stdout and stderr write everything, and escape what the locale cannot encode.

    A closed stream, as after a shell's `>&-`, becomes /dev/null. Otherwise the next file to be
    opened would get its file descriptor.
    """
    for name, mode in [("stdin", "r"), ("stdout", "w"), ("stderr", "w")]:
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
        elif mode == "w":
            setattr(sys, name, _reopened(getattr(sys, name)))


def _reopened(stream: io.TextIOWrapper) -> TextIO:
    return io.TextIOWrapper(
        _WholeWrites(stream.fileno(), "w", closefd=False),
        encoding=stream.encoding,
        errors="backslashreplace",
        line_buffering=stream.line_buffering,
        write_through=stream.write_through,
    )
