"""Where the input and output of a step's tasks go: `srun`'s own streams, files, or nowhere."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack

from shoal.client.streams import write_all
from shoal.compat.slurm.batch import file_names
from shoal.compat.slurm.steps.settings import Settings
from shoal.compat.slurm.steps.tasks import Task
from shoal.errors import InvalidArgument
from shoal.protocol.execs import CHUNK_BYTES
from shoal.records.batch import RunInfo

_NAMES = ("input", "output", "error")
_OF_A_TASK = re.compile(r"%\d*[tnN]")
_LINE = re.compile(rb"[^\n]*\n|[^\n]+")


class Lines:
    """A buffer for one stream of one task, which keeps its lines apart from those of the others."""

    def __init__(self, label: bytes, *, holds_back: bool) -> None:
        self._label, self._holds_back = label, holds_back
        self._held = b""
        self._is_mid_line = False

    def add(self, data: bytes) -> bytes:
        """Return what may be written now. A carriage return ends a line, for progress bars."""
        data, self._held = self._held + data, b""
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if self._holds_back and len(data) - end < CHUNK_BYTES:
            data, self._held = data[:end], data[end:]
        return self._labelled(data)

    def end(self) -> bytes:
        data, self._held = self._labelled(self._held), b""
        return data + b"\n" * self._is_mid_line

    def _labelled(self, data: bytes) -> bytes:
        if not (self._label and data):
            return data
        start = b"" if self._is_mid_line else self._label
        self._is_mid_line = not data.endswith(b"\n")
        return start + self._label.join(_LINE.findall(data))


class Streams:
    """The three streams of each task of a step, by its index and the stream's descriptor.

    A file that is one task's alone is opened on its node. `srun` opens the others.
    """

    def __init__(
        self,
        settings: Settings,
        tasks: Sequence[Task],
        run: RunInfo,
        *,
        step: int,
        directory: str,
        appends: bool,
        cleanup: ExitStack,
    ) -> None:
        self.on_node: dict[tuple[int, int], str] = {}
        self.in_srun: dict[tuple[int, int], int] = {}
        self._appends, self._cleanup = appends, cleanup
        self._opened: dict[tuple[str, bool], int] = {}
        is_labelled = settings.is_on("label") and not settings.is_on("pty")
        for stream, pattern in enumerate(_patterns(settings)):
            if pattern.isdecimal() and pattern not in {str(task.rank) for task in tasks}:
                raise InvalidArgument(
                    f"--{_NAMES[stream]} names task {pattern}, and there is none."
                )
            paths = {}
            for index, task in enumerate(tasks):
                if pattern.lower() in ("", "all", str(task.rank)):
                    self.in_srun[index, stream] = stream
                elif pattern.lower() != "none" and not pattern.isdecimal():
                    fields = {"job": run.job, "name": run.name, "user": run.user, "host": task.host}
                    name = file_names.expand(
                        pattern, **fields, node=task.node, task=task.rank, step=step
                    )
                    paths[index] = os.path.join(directory, name)
            users = Counter(paths.values())
            for index, path in paths.items():
                is_own = not stream or (users[path] == 1 and not is_labelled)
                if is_own and _OF_A_TASK.search(pattern):
                    self.on_node[index, stream] = path
                else:
                    self.in_srun[index, stream] = self._open(path, stream)
        width = len(str(len(tasks) - 1))
        holds_back = len(tasks) > 1 and not (settings.is_on("unbuffered") or settings.is_on("pty"))
        self._lines = {
            (index, stream): Lines(
                b"%*d: " % (width, tasks[index].rank) * is_labelled, holds_back=holds_back
            )
            for index, stream in self.in_srun
            if stream
        }

    @property
    def readers(self) -> dict[int, int]:
        """The tasks that `srun` feeds, each with the descriptor from which it does."""
        return {index: source for (index, stream), source in self.in_srun.items() if not stream}

    def write(self, index: int, data: bytes, is_stderr: bool) -> None:
        if (key := (index, 2 if is_stderr else 1)) in self._lines:
            write_all(self.in_srun[key], self._lines[key].add(data))

    def end(self, index: int) -> None:
        """Write what is left of a task's output."""
        for key in ((index, 1), (index, 2)):
            if key in self._lines:
                write_all(self.in_srun[key], self._lines[key].end())

    def _open(self, path: str, stream: int) -> int:
        if (key := (path, stream > 0)) not in self._opened:
            try:
                self._opened[key] = (
                    file_names.open_output(path, appends=self._appends)
                    if stream
                    else os.open(path, os.O_RDONLY)
                )
            except OSError as error:
                raise InvalidArgument(
                    f"Could not open the file of --{_NAMES[stream]}, {path}: {error.strerror}"
                ) from None
            self._cleanup.callback(os.close, self._opened[key])
        return self._opened[key]


def _patterns(settings: Settings) -> list[str]:
    if settings.is_on("pty"):
        return ["0", "0", "0"]
    stdin, stdout, stderr = map(settings.text, _NAMES)
    return [stdin, stdout, stderr or stdout]
