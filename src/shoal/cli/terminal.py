"""Workers' output, shoal's own messages and the progress bar, sharing one terminal."""

import sys
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from shoal.display.line_prefix import marked
from shoal.protocol.api import Output
from shoal.records.jobs import Progress, WorkerId

if TYPE_CHECKING:
    from shoal.display.progress import ProgressBar

_CONTROL_CHARACTERS = {
    code: f"\\x{code:02x}" for code in [*range(0x20), *range(0x7F, 0xA0)] if code != 0x09
} | {
    # These break a line, or turn the rest of it around.
    code: f"\\u{code:04x}"
    for code in [*range(0x2028, 0x202F), *range(0x2066, 0x206A)]
}
_LONGEST_HELD_LINE = 1 << 16
# A line that stays unfinished this long is shown as it is, if somebody is watching.
_PARTIAL_LINE_DELAY = 2.0


def plain(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot steer a terminal."""
    return text.translate(_CONTROL_CHARACTERS).encode(errors="backslashreplace").decode()


def say(message: str) -> None:
    lines = "\n".join(plain(line) for line in message.splitlines())
    print(f"shoal: {lines}", file=sys.stderr, flush=True)


@dataclass
class _Line:
    held: bytearray = field(default_factory=bytearray)
    since: float = 0.0


class Screen:
    """With `marked`, each line starts with its worker's number. Otherwise bytes pass unchanged."""

    def __init__(self, *, marked: bool) -> None:
        self._marked = marked
        self._lines: dict[tuple[WorkerId, bool], _Line] = {}
        self._unfinished: dict[bool, WorkerId | None] = {False: None, True: None}  # by stream
        self._is_terminal = sys.stderr.isatty()
        self._shares_terminal = self._is_terminal and sys.stdout.isatty()
        self._bar: ProgressBar | None = None

    def show_output(self, output: Output) -> None:
        extent = output.extent
        bounds = [0, *extent.switches, extent.length]
        for index in range(len(bounds) - 1):
            if data := output.data[bounds[index] : bounds[index + 1]]:
                self._take(extent.worker, bool(index % 2), data)

    def end_of_output(self, worker: WorkerId) -> None:
        for is_stderr in (False, True):
            line = self._lines.pop((worker, is_stderr), None)
            if line and (line.held or self._unfinished[is_stderr] == worker):
                self._write(worker, is_stderr, bytes(line.held) + b"\n")

    def say(self, message: str) -> None:
        self.clear_bar()
        if self._is_mid_line():
            print(file=sys.stderr)
            self._unfinished[True] = None
            if self._shares_terminal:
                self._unfinished[False] = None
        say(message)

    def refresh(self, progress: Progress | None) -> None:
        if not self._is_terminal:
            return
        for (worker, is_stderr), line in self._lines.items():
            if line.held and time.monotonic() - line.since > _PARTIAL_LINE_DELAY:
                self._release(worker, is_stderr, line, len(line.held))
        if progress is not None and not self._is_mid_line():
            self._draw_bar(progress)

    def clear_bar(self) -> None:
        if self._bar is not None:
            self._bar.clear()

    def _is_mid_line(self) -> bool:
        return bool(self._unfinished[True] or (self._shares_terminal and self._unfinished[False]))

    def _take(self, worker: WorkerId, is_stderr: bool, data: bytes) -> None:
        if not self._marked:
            self._write(worker, is_stderr, data)
            return
        line = self._lines.setdefault((worker, is_stderr), _Line())
        if not line.held:
            line.since = time.monotonic()
        line.held += data
        end = line.held.rfind(b"\n") + 1
        if len(line.held) - end > _LONGEST_HELD_LINE:
            end = len(line.held)
        if end:
            self._release(worker, is_stderr, line, end)

    def _release(self, worker: WorkerId, is_stderr: bool, line: _Line, end: int) -> None:
        self._write(worker, is_stderr, bytes(line.held[:end]))
        del line.held[:end]
        line.since = time.monotonic()

    def _write(self, worker: WorkerId, is_stderr: bool, data: bytes) -> None:
        self.clear_bar()
        unfinished = self._unfinished[is_stderr]
        self._unfinished[is_stderr] = None if data.endswith(b"\n") else worker
        if self._marked:
            data = marked(data, worker, unfinished)
        stream = (sys.stderr if is_stderr else sys.stdout).buffer
        stream.write(data)
        stream.flush()

    def _draw_bar(self, progress: Progress) -> None:
        if self._bar is None:
            from shoal.display.progress import ProgressBar

            self._bar = ProgressBar()
        self._bar.draw(progress)
