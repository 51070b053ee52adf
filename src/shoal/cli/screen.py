"""Writing workers' output, shoal's own messages and progress bars to one terminal."""

import os
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TextIO

from shoal.cli.streams import OutputError
from shoal.cli.terminal import say
from shoal.display.line_prefix import prefix_lines, without_overwritten
from shoal.protocol.api import Output
from shoal.records.jobs import Progress, WorkerId

if TYPE_CHECKING:
    from shoal.display.progress import ProgressBar

_LONGEST_BUFFERED_LINE = 1 << 16
# On a terminal, a line that has had no newline for this many seconds is shown as it is.
_PARTIAL_LINE_DELAY = 2.0
# Progress bars take turns on the terminal's last row, for this many seconds each.
_TURN = 1.5


@dataclass
class _PartialLine:
    """A worker's output on one stream that is buffered until its newline arrives."""

    buffered: bytearray = field(default_factory=bytearray)
    since: float = 0.0
    is_redrawn: bool = False  # it is a progress bar on a terminal


class Screen:
    """The display of a running job: its workers' output, shoal's messages and progress bars.

    With `prefixed`, each line starts with its worker's number. Otherwise bytes pass unchanged.
    A terminal's last row shows the status: a bar, which is erased before anything else is written.
    """

    def __init__(self, *, prefixed: bool) -> None:
        self.incomplete: set[int] = set()  # the slots of the workers whose logs lack some output
        self._prefixed = prefixed
        self._lines: dict[tuple[WorkerId, bool], _PartialLine] = {}
        # These are for stdout (False) and stderr (True).
        self._is_terminal = {False: sys.stdout.isatty(), True: sys.stderr.isatty()}
        self._unfinished: dict[bool, WorkerId | None] = {False: None, True: None}
        self._shares_terminal = all(self._is_terminal.values())
        self._bar: ProgressBar | None = None
        self._redrawn_row: tuple[TextIO, int] | None = None  # its stream and its width

    def show_output(self, output: Output) -> None:
        """Write a chunk of a worker's log, each part to the stream that the worker wrote it to."""
        extent = output.extent
        if extent.has_gaps:
            self.incomplete.add(extent.worker.slot)
        bounds = [0, *extent.switches, extent.length]
        for index in range(len(bounds) - 1):
            if data := output.data[bounds[index] : bounds[index + 1]]:
                self._append(extent.worker, bool(index % 2), data)

    def end_of_output(self, worker: WorkerId) -> None:
        """Write what is still buffered for a worker that has ended, and finish its last line."""
        for is_stderr in (False, True):
            line = self._lines.pop((worker, is_stderr), None)
            if line and (line.buffered or self._unfinished[is_stderr] == worker):
                self._write(worker, is_stderr, bytes(line.buffered) + b"\n")

    def say(self, message: str) -> None:
        """Print one of shoal's own messages, on a line of its own."""
        self.clear_status()
        with suppress(OutputError):
            self._end_row(is_stderr=True)
        say(message)

    def refresh(self, progress: Progress | None) -> None:
        """On a terminal, show partial lines that have waited too long, and redraw the status."""
        now = time.monotonic()
        turns: list[tuple[WorkerId, bool] | Progress] = []
        for (worker, is_stderr), line in self._lines.items():
            if line.is_redrawn:
                turns.append((worker, is_stderr))
            elif self._is_terminal[is_stderr] and now - line.since > _PARTIAL_LINE_DELAY:
                self._flush(worker, is_stderr, line, len(line.buffered))
        if progress is not None and self._is_terminal[True] and not self._unfinished[True]:
            turns.append(progress)
        if turns:
            turn = turns[int(now / _TURN) % len(turns)]
            if isinstance(turn, Progress):
                self._draw_bar(turn)
            else:
                self._draw_redrawn_line(*turn)

    def clear_status(self) -> None:
        if self._bar is not None:
            self._bar.clear()
        self._clear_redrawn_row()

    def _append(self, worker: WorkerId, is_stderr: bool, data: bytes) -> None:
        if not self._prefixed:
            self._write(worker, is_stderr, data)
            return
        line = self._lines.setdefault((worker, is_stderr), _PartialLine())
        if not line.buffered:
            line.since = time.monotonic()
        line.buffered += data
        if self._is_terminal[is_stderr]:
            self._drop_overwritten(is_stderr, line)
        end = line.buffered.rfind(b"\n") + 1
        if len(line.buffered) - end > _LONGEST_BUFFERED_LINE:
            end = len(line.buffered)
        self._flush(worker, is_stderr, line, end)

    def _drop_overwritten(self, is_stderr: bool, line: _PartialLine) -> None:
        """Keep only the last drawing of each buffered line, and note if the last one is redrawn."""
        whole, newline, rest = bytes(line.buffered).rpartition(b"\n")
        kept = without_overwritten(rest)
        line.is_redrawn = (line.is_redrawn and not newline) or kept != rest or b"\r" in rest
        if (shown := without_overwritten(whole) + newline + kept) != line.buffered:
            line.buffered[:] = shown
            self._end_row(is_stderr)  # or the new drawing would continue an old one

    def _flush(self, worker: WorkerId, is_stderr: bool, line: _PartialLine, end: int) -> None:
        if end:
            self._write(worker, is_stderr, bytes(line.buffered[:end]))
            del line.buffered[:end]
            line.since = time.monotonic()

    def _write(self, worker: WorkerId, is_stderr: bool, data: bytes) -> None:
        self.clear_status()
        unfinished = self._unfinished[is_stderr]
        self._set_unfinished(is_stderr, None if data.endswith(b"\n") else worker)
        if self._prefixed:
            data = prefix_lines(data, worker, unfinished)
        stream = _stream(is_stderr).buffer
        stream.write(data)
        stream.flush()

    def _set_unfinished(self, is_stderr: bool, worker: WorkerId | None) -> None:
        """Note the worker whose line on this stream has no newline yet, if there is one."""
        for each in (False, True) if self._shares_terminal else (is_stderr,):
            self._unfinished[each] = worker

    def _end_row(self, is_stderr: bool) -> None:
        if self._unfinished[is_stderr]:
            self._set_unfinished(is_stderr, None)
            print(file=_stream(is_stderr), flush=True)

    def _draw_redrawn_line(self, worker: WorkerId, is_stderr: bool) -> None:
        """Show a worker's own progress bar as the status, cut to fit on one row."""
        from rich.text import Text

        self.clear_status()
        self._end_row(is_stderr)
        stream = _stream(is_stderr)
        line = prefix_lines(bytes(self._lines[worker, is_stderr].buffered), worker, None)
        text = Text.from_ansi(line.decode(stream.encoding, "ignore").replace("\r", ""))
        text.expand_tabs(8)
        text.truncate(_columns(stream) - 1)
        self._redrawn_row = stream, text.cell_len
        print(text.plain, end="", file=stream, flush=True)

    def _clear_redrawn_row(self) -> None:
        if self._redrawn_row is not None:
            (stream, width), self._redrawn_row = self._redrawn_row, None
            # With spaces, since a dumb terminal knows no escape sequences.
            print(f"\r{' ' * width}\r", end="", file=stream, flush=True)

    def _draw_bar(self, progress: Progress) -> None:
        self._clear_redrawn_row()
        if self._bar is None:
            from shoal.display.progress import ProgressBar

            self._bar = ProgressBar()
        self._bar.draw(progress)


def _stream(is_stderr: bool) -> TextIO:
    return sys.stderr if is_stderr else sys.stdout


def _columns(terminal: TextIO) -> int:
    try:
        return os.get_terminal_size(terminal.fileno()).columns or 80
    except OSError:
        return 80
