"""The terminal progress bar of a training loop (`iterate` or `train`)."""

import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from typing import Any, Self, TextIO

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    ProgressColumn,
    Task,
    TextColumn,
    TimeRemainingColumn,
)
from rich.text import Text

from shoal.records import jobs
from shoal.util.units import counted

_REDRAW_SECONDS = 0.25


class ProgressBar(Progress):
    """A one-line bar on stderr that shows the iterations done, their rate and the live workers."""

    def __init__(self) -> None:
        super().__init__(
            TextColumn("{task.description}"),
            BarColumn(bar_width=24),
            _RateColumn(),
            TextColumn("{task.fields[workers]}"),
            TimeRemainingColumn(),
            console=Console(stderr=True),
            transient=True,
            speed_estimate_period=5.0,
        )
        self._call: int | None = None
        self._terminal = sys.stderr
        self._is_drawn = False

    def draw(self, progress: jobs.Progress) -> None:
        """Draw the bar on the current line, where it stays until the next `draw` or `clear`."""
        self._update(progress)
        if not self.console.is_dumb_terminal:
            with self.console.capture() as captured:
                self.console.print(self.get_renderable())
            line = captured.get().partition("\n")[0]
            self._is_drawn = True
            self._write(f"\r{line}\x1b[K")

    def clear(self) -> None:
        if self._is_drawn:
            self._is_drawn = False
            self._write("\r\x1b[2K")

    def _write(self, text: str) -> None:
        with suppress(OSError):  # training goes on if its terminal hangs up
            print(text, end="", file=self._terminal, flush=True)

    def _update(self, progress: jobs.Progress) -> None:
        if progress.call != self._call:
            self._call = progress.call
            for task in self.task_ids:
                self.remove_task(task)
            self.add_task("", total=progress.iterations, completed=progress.rounds, workers="")
        of = "" if progress.iterations is None else f"/{progress.iterations}"
        self.update(
            self.task_ids[0],
            description=f"iteration {progress.rounds}{of}",
            completed=progress.rounds,
            workers=counted(progress.workers, "worker"),
        )


class InlineBar:
    """The progress bar for a script that is run with plain `python`, and not as a job.

    The bar is erased before anything that the script prints. Rich's own redirection would move
    stdout to stderr, and read the script's text as markup.
    """

    def __init__(self) -> None:
        self._bar = ProgressBar()
        self._due = time.monotonic() + _REDRAW_SECONDS  # so a short loop shows no bar
        self._is_mid_line = False
        self._restore = ExitStack()

    def __enter__(self) -> Self:
        for redirect, stream in (redirect_stdout, sys.stdout), (redirect_stderr, sys.stderr):
            if stream is not None and stream.isatty():
                hooked: Any = _HookedStream(stream, self._before_write)
                self._restore.enter_context(redirect(hooked))
        return self

    def __exit__(self, *_: object) -> None:
        self._restore.close()
        self._bar.clear()

    def is_due(self) -> bool:
        """Whether it is time to redraw the bar, and the script is not in the middle of a line."""
        return time.monotonic() >= self._due and not self._is_mid_line

    def draw(self, progress: jobs.Progress) -> None:
        self._due = time.monotonic() + _REDRAW_SECONDS
        self._bar.draw(progress)

    def _before_write(self, text: str) -> None:
        self._bar.clear()
        self._is_mid_line = not text.endswith("\n")


class _HookedStream:
    """A wrapper for a text stream that calls `before_write` with the text before each write."""

    def __init__(self, stream: TextIO, before_write: Callable[[str], None]) -> None:
        self._stream = stream
        self._before_write = before_write

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if text:
            self._before_write(text)
        return self._stream.write(text)


class _RateColumn(ProgressColumn):
    """The column of the bar that shows iterations per second."""

    def render(self, task: Task) -> Text:
        rate = task.speed or 0.0
        return Text(f"{rate:,.0f} it/s" if rate >= 100 else f"{rate:.3g} it/s")
