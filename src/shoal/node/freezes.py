"""Detection of a frozen process of shoal's own: one that a signal or a debugger has stopped.

A node's processes watch each other, and kill one that stays frozen. A process that is only slow,
or waits for a disk, is never taken for frozen.
"""

import socket
import struct
import time
from contextlib import suppress

import psutil

CHECK_INTERVAL = 1.0
# Seconds for which each process may stay frozen. Workers die with their agent or supervisor, so
# those get time to be woken. The agent's is well beyond the silence after which its node is lost.
AGENT_TIMEOUT = 30.0
SUPERVISOR_TIMEOUT = 15.0
# The engine acts last, on an agent that is frozen together with all that would have killed it.
NODE_TIMEOUT = 45.0
# For a process whose death costs nothing: a fork server, or a supervisor whose worker is to end.
SHORT_TIMEOUT = 3.0

_STOPPED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
_CREDENTIALS = struct.Struct("3i")


class FreezeTimer:
    """Measures for how long a process has been frozen.

    Checks are counted, not timed, so a watcher that was itself frozen blames nobody on waking.
    """

    def __init__(self, pid: int, interval: float = CHECK_INTERVAL) -> None:
        self.pid = pid
        self._interval = interval
        self._process: psutil.Process | None = None
        self._frozen_for = 0.0

    def check(self) -> float:
        """Return for how many seconds the process has been frozen. Call it once per interval."""
        is_stopped = False
        with suppress(psutil.Error):
            self._process = self._process or psutil.Process(self.pid)
            # `is_running` tells the process from a later one with the same pid.
            is_stopped = self._process.status() in _STOPPED and self._process.is_running()
        self._frozen_for = self._frozen_for + self._interval if is_stopped else 0.0
        return self._frozen_for

    def is_awake(self) -> bool:
        """Return whether the process is neither frozen nor dead, and if so start counting anew."""
        with suppress(psutil.Error):
            self._process = self._process or psutil.Process(self.pid)
            if self._process.status() not in (*_STOPPED, psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD):
                self._frozen_for = 0.0
                return True
        return False

    def kill_after(self, timeout: float) -> None:
        """Do as `check` does, and kill the process if it has been frozen for over `timeout`."""
        if self.check() > timeout and self._process is not None:
            with suppress(psutil.Error):
                self._process.kill()


class AgentWatchdog:
    """Kills the agent that made `connection` if it stays frozen.

    Its workers then end as with any dead agent, and the engine starts another.
    """

    def __init__(self, connection: socket.socket, interval: float) -> None:
        credentials = connection.getsockopt(
            socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
        )
        self._timer = FreezeTimer(_CREDENTIALS.unpack(credentials)[0], interval)
        self._interval = interval
        self.due = time.monotonic() + interval

    def check_if_due(self) -> None:
        if (now := time.monotonic()) >= self.due:
            self.due = now + self._interval
            self._timer.kill_after(AGENT_TIMEOUT)
