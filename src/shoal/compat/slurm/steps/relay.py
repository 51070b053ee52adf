"""`srun`'s part while a step runs: it passes on streams and signals, and acts on tasks' exits."""

import errno
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from msgspec.structs import replace

from shoal.client.steps import Output, RunningStep
from shoal.client.streams import handling, leave, raw_terminal, stdin_reader
from shoal.compat.slurm import messages
from shoal.compat.slurm.steps.settings import Settings
from shoal.compat.slurm.steps.streams import Streams
from shoal.compat.slurm.steps.tasks import Task
from shoal.compat.slurm.syntax import values
from shoal.protocol.messages import ExecRequest
from shoal.records.jobs import Exit
from shoal.records.steps import shell_status, worst

_DOUBLE_INTERRUPT = 1.0
# How long tasks have from an abort's SIGINT, and from SIGTERM, until SIGKILL.
_AFTER_INTERRUPT = 2.0
_KILL_WAIT = 30.0
# How long an `srun` that is told to end waits for the tasks that it has killed.
_LEAVE_AFTER = 5.0


class Relay:
    """One running step, seen from `srun`. `label` names it, as in `StepId=12.0`.

    `is_job_stopping` tells a SIGTERM for the whole job from one that is meant for `srun`.
    """

    def __init__(
        self,
        step: RunningStep,
        label: str,
        tasks: Sequence[Task],
        settings: Settings,
        is_job_stopping: Callable[[], bool],
    ) -> None:
        self.is_cancelled = False
        self._step, self._label, self._tasks, self._settings = step, label, tasks, settings
        self._is_job_stopping = is_job_stopping
        self._interrupted_at = -math.inf
        self._is_over = threading.Event()

    def run(self, requests: Sequence[ExecRequest], streams: Streams) -> Exit:
        """Start the tasks, carry their streams until all have ended, and return the step's exit."""
        with ExitStack() as cleanup:
            cleanup.callback(self._is_over.set)
            self._take_signals(cleanup)
            self._step.launch(requests)
            source = next(iter(streams.readers.values()), 0)
            self._step.feed(cleanup.enter_context(stdin_reader(source)), streams.readers)
            if limit := self._settings.get("time", values.parse_time):
                self._later(limit, self._time_out)
            exits: list[Exit] = []
            for event in self._step.events():
                if isinstance(event, Output):
                    streams.write(*event)
                    continue
                streams.end(event.task)
                ending = _with_errno(event.exit)
                self._report(self._tasks[event.task], ending)
                exits.append(ending)
                if len(exits) < len(self._tasks):
                    self._after_exit(ending, is_first=len(exits) == 1)
        return worst(exits)

    def _take_signals(self, cleanup: ExitStack) -> None:
        handlers: dict[signal.Signals, Callable[[int], None]] = {
            signal.SIGINT: self._interrupt,
            signal.SIGALRM: lambda _: leave(signal.SIGKILL),
        }
        handlers |= dict.fromkeys([signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT], self._end)
        handlers |= dict.fromkeys([signal.SIGUSR1, signal.SIGUSR2], self._step.send_signal)
        if self._settings.is_on("pty"):
            first = [task.rank for task in self._tasks].index(0)
            cleanup.enter_context(raw_terminal(lambda size: self._step.resize(first, size)))
        cleanup.enter_context(handling(handlers))

    def _after_exit(self, ending: Exit, *, is_first: bool) -> None:
        if self.is_cancelled:
            return
        if shell_status(ending) and self._settings.is_on("kill-on-bad-exit"):
            self._unless_job_stops(self._terminate)
        elif is_first and (seconds := self._settings.count("wait", 0)):
            self._later(seconds, lambda: self._stop_waiting(seconds))

    def _report(self, task: Task, ending: Exit) -> None:
        if not shell_status(ending):
            return
        how = f"Exited with exit code {ending.code}"
        if ending.signal:
            how = signal.strsignal(ending.signal) or f"Signal {ending.signal}"
        if ending.reason:
            messages.error(f"{task.host}: task {task.rank} {ending.reason}")
        messages.error(f"{task.host}: task {task.rank}: {how}")

    # A handler may have interrupted a write to stderr, so these two leave their work to a thread.

    def _interrupt(self, _: int) -> None:
        earlier, self._interrupted_at = self._interrupted_at, time.monotonic()
        is_second = self._interrupted_at - earlier < _DOUBLE_INTERRUPT
        self._later(0, lambda: self._on_interrupt(is_second))

    def _end(self, _: int) -> None:
        self._unless_job_stops(self._force_termination)

    def _on_interrupt(self, is_second: bool) -> None:
        aborts = is_second or self._settings.is_on("quit-on-interrupt")
        if not (aborts or self._settings.is_on("disable-status")):
            messages.say("interrupt (one more within 1 sec to abort)")
            running = len(self._tasks) - len(self._step.exits)
            messages.say(f"{self._label}: {running} of {len(self._tasks)} tasks are running")
            return
        self.is_cancelled |= aborts
        self._step.send_signal(signal.SIGINT)
        messages.say(f"sending Ctrl-C to {self._label}")
        if aborts:
            self._later(_AFTER_INTERRUPT, self._force_termination)

    def _force_termination(self) -> None:
        self.is_cancelled = True
        self._step.send_signal(signal.SIGKILL)
        # Without the controller, no word of the tasks' ends would come.
        self._later(_LEAVE_AFTER, lambda: os.kill(os.getpid(), signal.SIGALRM))
        messages.say("forcing job termination")

    def _stop_waiting(self, seconds: int) -> None:
        self.is_cancelled = True
        messages.say(f"First task exited {seconds}s ago\nTerminating {self._label}")
        self._step.send_signal(signal.SIGKILL)

    def _time_out(self) -> None:
        messages.error(f"*** {self._label} CANCELLED DUE TO TIME LIMIT ***")
        self._terminate()

    def _terminate(self) -> None:
        if self.is_cancelled:
            return
        self.is_cancelled = True
        messages.say(f"Terminating {self._label}")
        self._step.send_signal(signal.SIGTERM)
        self._later(_KILL_WAIT, lambda: self._step.send_signal(signal.SIGKILL))

    def _unless_job_stops(self, end_tasks: Callable[[], object]) -> None:
        """End the tasks, unless their whole job is stopping, in which case they keep its grace."""
        self._later(0, lambda: self._is_job_stopping() or end_tasks())

    def _later(self, seconds: float, act: Callable[[], object]) -> None:
        """Do something in a thread after a while, unless the step is over by then."""
        threading.Thread(target=lambda: self._is_over.wait(seconds) or act(), daemon=True).start()


def _with_errno(ending: Exit) -> Exit:
    """Give a task that could not start the exit code that Slurm does, which is the errno."""
    if not ending.never_started:
        return ending
    is_denied = os.strerror(errno.EACCES) in ending.reason
    return replace(ending, code=errno.EACCES if is_denied else errno.ENOENT)
