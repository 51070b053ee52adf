"""A small event loop for concurrent handshakes, as the caller's thread may already run asyncio."""

import select
from time import monotonic

from shoal.collective.transport.handshake import Steps
from shoal.collective.transport.interrupt import Interrupt


class Tasks:
    """A set of generators, each waiting for a socket or a time. Their errors reach the caller."""

    def __init__(self) -> None:
        self._polling: dict[Steps[None], tuple[int, int]] = {}
        self._sleeping: dict[Steps[None], float] = {}

    def start(self, task: Steps[None]) -> None:
        """Run `task` up to its next wait."""
        wait = next(task, None)
        if isinstance(wait, tuple):
            self._polling[task] = wait[0].fileno(), wait[1]
        elif wait is not None:
            self._sleeping[task] = monotonic() + wait

    def advance(self, interrupt: Interrupt, deadline: float) -> None:
        """Wait until some tasks can go on, at most until `deadline`, and run them."""
        poller = select.poll()
        poller.register(interrupt, select.POLLIN)
        for fd, event in self._polling.values():
            poller.register(fd, event)
        seconds = min([deadline, *self._sleeping.values()]) - monotonic()
        ready = dict(poller.poll(1000 * min(max(seconds, 0), 1)))
        interrupt.check()
        now = monotonic()
        due = [task for task, (fd, _) in self._polling.items() if fd in ready]
        due += [task for task, moment in self._sleeping.items() if moment <= now]
        for task in due:
            self._forget(task)
            self.start(task)

    def cancel(self, task: Steps[None]) -> None:
        self._forget(task)
        task.close()

    def cancel_all(self) -> None:
        for task in [*self._polling, *self._sleeping]:
            self.cancel(task)

    def _forget(self, task: Steps[None]) -> None:
        self._polling.pop(task, None)
        self._sleeping.pop(task, None)
