"""The progress bar of an `iterate` call."""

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
from shoal.resources import counted


class RoundsBar(Progress):
    """Rounds, rate and live workers, on stderr."""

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

    def show(self, progress: jobs.Progress) -> None:
        if progress.call != self._call:
            self._call = progress.call
            for task in self.task_ids:
                self.remove_task(task)
            self.add_task("", total=progress.iterations, completed=progress.rounds, workers="")
        of = "" if progress.iterations is None else f"/{progress.iterations}"
        self.update(
            self.task_ids[0],
            description=f"round {progress.rounds}{of}",
            completed=progress.rounds,
            workers=counted(progress.workers, "worker"),
        )


class _RateColumn(ProgressColumn):
    def render(self, task: Task) -> Text:
        rate = task.speed or 0.0
        return Text(f"{rate:,.0f} rounds/s" if rate >= 100 else f"{rate:.3g} rounds/s")
