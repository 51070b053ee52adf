"""How long a worker spends in the user's functions, and saying so when that is too long."""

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
    """Waiting for peers is not counted, so it is the slow or hung worker itself that stands out."""

    def __init__(self) -> None:
        self.in_round = 0.0
        self._mapping, self._maps = 0.0, 0
        # The function, and when it would have begun had all of the round's time been spent in it.
        self._running: tuple[TaskContext, float] | None = None

    def call(self, here: TaskContext, function: Callable[..., T], *arguments: Any) -> T:
        start = perf_counter()
        self._running = here, start - self.in_round
        try:
            return call_user(here, function, *arguments)
        finally:
            self._running = None
            spent = perf_counter() - start
            self.in_round += spent
            if here.partition is not None:
                self._mapping += spent
                self._maps += 1

    def pace(self) -> float | None:
        """Seconds for one partition since it was last asked, if it has had any."""
        pace = self._mapping / self._maps if self._maps else None
        self._mapping, self._maps = 0.0, 0
        return pace

    @contextmanager
    def watched(self, timeout: float, tell: Callable[[messages.Message], None]) -> Iterator[None]:
        """Send pulses, whose absence shows a frozen process, or else word that it has hung."""
        is_over, worker = threading.Event(), threading.get_ident()

        def watch() -> None:
            has_warned = False
            while not is_over.wait(min(timeout / 4, messages.HEARTBEAT_INTERVAL / 2)):
                running = self._running
                if running is None or perf_counter() - running[1] < timeout:
                    tell(messages.WorkerHeartbeat())
                    continue
                reason = f"hung in {running[0]}, past round_timeout={format_duration(timeout)}"
                if not has_warned:
                    has_warned = True
                    stack = traceback.format_stack(sys._current_frames()[worker], limit=8)
                    warn(f"this worker {reason}. It is at:\n{''.join(stack).rstrip()}")
                tell(messages.Hung(reason))

        threading.Thread(target=watch, name="shoal-watchdog", daemon=True).start()
        try:
            yield
        finally:
            is_over.set()
