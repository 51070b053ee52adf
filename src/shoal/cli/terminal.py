"""Writing workers' output, shoal's own messages and the progress bar to one terminal."""

import sys
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from shoal.display.line_prefix import prefix_lines
from shoal.protocol.api import Output
from shoal.records.jobs import Progress, WorkerId

if TYPE_CHECKING:
    from shoal.display.progress import ProgressBar

_CONTROL_CHARACTERS = {
    code: f"\\x{code:02x}" for code in [*range(0x20), *range(0x7F, 0xA0)] if code != 0x09
} | {
    # These break a line, or change the direction of its text.
    code: f"\\u{code:04x}"
    for code in [*range(0x2028, 0x202F), *range(0x2066, 0x206A)]
}
_LONGEST_BUFFERED_LINE = 1 << 16
# On a terminal, a line that has had no newline for this many seconds is shown as it is.
_PARTIAL_LINE_DELAY = 2.0


def escape_controls(text: str) -> str:
    """Return `text` with its control characters escaped, so that a terminal cannot act on them."""
    return text.translate(_CONTROL_CHARACTERS).encode(errors="backslashreplace").decode()


def say(message: str) -> None:
    """Print one of shoal's own messages to stderr, after the prefix `shoal: `."""
    lines = "\n".join(escape_controls(line) for line in message.splitlines())
    print(f"shoal: {lines}", file=sys.stderr, flush=True)


@dataclass
class _PartialLine:
    """A worker's output on one stream that is buffered until its newline arrives."""

    buffered: bytearray = field(default_factory=bytearray)
    since: float = 0.0


class Screen:
    """The display of a running job: its workers' output, shoal's messages and a progress bar.

    With `prefixed`, each line starts with its worker's number. Otherwise bytes pass unchanged.
    """

    def __init__(self, *, prefixed: bool) -> None:
        self._prefixed = prefixed
        self._lines: dict[tuple[WorkerId, bool], _PartialLine] = {}
        # For stdout (False) and stderr (True), the worker whose last line has no newline yet.
        self._unfinished: dict[bool, WorkerId | None] = {False: None, True: None}
        self._is_terminal = sys.stderr.isatty()
        self._shares_terminal = self._is_terminal and sys.stdout.isatty()
        self._bar: ProgressBar | None = None

    def show_output(self, output: Output) -> None:
        """Write a chunk of a worker's log, each part to the stream that the worker wrote it to."""
        extent = output.extent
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
        self.clear_bar()
        if self._is_mid_line():
            print(file=sys.stderr)
            self._unfinished[True] = None
            if self._shares_terminal:
                self._unfinished[False] = None
        say(message)

    def refresh(self, progress: Progress | None) -> None:
        """On a terminal, show partial lines that have waited too long, and redraw the bar."""
        if not self._is_terminal:
            return
        for (worker, is_stderr), line in self._lines.items():
            if line.buffered and time.monotonic() - line.since > _PARTIAL_LINE_DELAY:
                self._flush(worker, is_stderr, line, len(line.buffered))
        if progress is not None and not self._is_mid_line():
            self._draw_bar(progress)

    def clear_bar(self) -> None:
        if self._bar is not None:
            self._bar.clear()

    def _is_mid_line(self) -> bool:
        return bool(self._unfinished[True] or (self._shares_terminal and self._unfinished[False]))

    def _append(self, worker: WorkerId, is_stderr: bool, data: bytes) -> None:
        if not self._prefixed:
            self._write(worker, is_stderr, data)
            return
        line = self._lines.setdefault((worker, is_stderr), _PartialLine())
        if not line.buffered:
            line.since = time.monotonic()
        line.buffered += data
        end = line.buffered.rfind(b"\n") + 1
        if len(line.buffered) - end > _LONGEST_BUFFERED_LINE:
            end = len(line.buffered)
        if end:
            self._flush(worker, is_stderr, line, end)

    def _flush(self, worker: WorkerId, is_stderr: bool, line: _PartialLine, end: int) -> None:
        self._write(worker, is_stderr, bytes(line.buffered[:end]))
        del line.buffered[:end]
        line.since = time.monotonic()

    def _write(self, worker: WorkerId, is_stderr: bool, data: bytes) -> None:
        self.clear_bar()
        unfinished = self._unfinished[is_stderr]
        self._unfinished[is_stderr] = None if data.endswith(b"\n") else worker
        if self._prefixed:
            data = prefix_lines(data, worker, unfinished)
        stream = (sys.stderr if is_stderr else sys.stdout).buffer
        stream.write(data)
        stream.flush()

    def _draw_bar(self, progress: Progress) -> None:
        if self._bar is None:
            from shoal.display.progress import ProgressBar

            self._bar = ProgressBar()
        self._bar.draw(progress)
