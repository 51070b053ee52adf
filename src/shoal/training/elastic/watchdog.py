"""Times the user's functions, and reports a worker that hangs in one."""

import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any, TypeVar

from shoal.protocol import messages
from shoal.training.context import TaskContext, call_user
from shoal.util.notices import warn
from shoal.util.units import format_duration

T = TypeVar("T")


class Watchdog:
    """Measures the time that a worker spends in the user's functions in each iteration.

    Waiting for peers is not counted, so only the slow or hung worker itself stands out.
    """

    def __init__(self) -> None:
        self._iteration_seconds = 0.0
        self._map_seconds, self._map_count = 0.0, 0
        # The running function, and its start time minus the time already spent in this iteration.
        self._running: tuple[TaskContext, float] | None = None

    def reset(self) -> None:
        """Begin a new iteration, which has the whole time limit."""
        self._iteration_seconds = 0.0

    def start(self, context: TaskContext) -> None:
        """Count the time from now until `stop` as the user's."""
        self._running = context, perf_counter() - self._iteration_seconds

    def stop(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            total = perf_counter() - running[1]
            if running[0].partition is not None:
                self._map_seconds += total - self._iteration_seconds
                self._map_count += 1
            self._iteration_seconds = total

    def call(self, context: TaskContext, function: Callable[..., T], *arguments: Any) -> T:
        """Call a user's function, and add its time to the iteration's."""
        self.start(context)
        try:
            return call_user(context, function, *arguments)
        finally:
            self.stop()

    def pace(self) -> float | None:
        """Return the mean seconds for a partition since the last call, or None if none ran."""
        pace = self._map_seconds / self._map_count if self._map_count else None
        self._map_seconds, self._map_count = 0.0, 0
        return pace

    @contextmanager
    def watching(self, timeout: float, send: Callable[[messages.Message], None]) -> Iterator[None]:
        """Report a hang, from a thread, once an iteration exceeds `timeout`."""
        is_over, worker = threading.Event(), threading.get_ident()

        def watch() -> None:
            has_warned = False
            while not is_over.wait(min(timeout / 4, messages.HEARTBEAT_INTERVAL / 2)):
                running = self._running
                if running is None or perf_counter() - running[1] < timeout:
                    continue
                reason = f"hung in {running[0]}, past round_timeout={format_duration(timeout)}"
                if not has_warned:
                    has_warned = True
                    stack = traceback.format_stack(sys._current_frames()[worker], limit=8)
                    warn(f"this worker {reason}. It is at:\n{''.join(stack).rstrip()}")
                send(messages.Hung(reason))

        threading.Thread(target=watch, name="shoal-watchdog", daemon=True).start()
        try:
            yield
        finally:
            is_over.set()
