"""The agent's record of one worker, and its checks that the worker's supervisor does its job."""

import asyncio
import math
import os
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from shoal.node import freezes, processes
from shoal.node.cgroups.worker_cgroup import WorkerCgroup
from shoal.node.files import NodeFiles
from shoal.node.fork_client import ForkClient
from shoal.node.supervisor import KILL_TIMEOUT, READY, UNKILLABLE
from shoal.protocol import environment
from shoal.protocol.framing import expect
from shoal.protocol.messages import Launch, Note, Signal, StartExec, Stop, WorkerReport
from shoal.protocol.streams import MessageStream
from shoal.records.jobs import Exit, WorkerId

# For a supervisor that is stuck but not frozen, as on a file system that does not answer.
_START_TIMEOUT = 300.0
_STOP_TIMEOUT = 2 * KILL_TIMEOUT
_KILL_INTERVAL = 0.05
_KILLED = Exit(signal=int(signal.SIGKILL))


class RunningWorker:
    """A worker from its launch to its exit, with the connection to its supervisor."""

    def __init__(self, files: NodeFiles, worker: WorkerId) -> None:
        self.report = WorkerReport(worker)
        self.kill_reason = ""  # why the agent killed its processes, if it did
        self.cgroup: WorkerCgroup | None = None
        self._files = files
        self._supervisor: MessageStream | None = None
        self._timer: freezes.FreezeTimer | None = None
        self._term_at = self._kill_at = math.inf
        self._notice_signal: int | None = None
        self._why = ""
        self._start_within = math.inf
        self._overdue_for = 0.0
        self._is_abandoned = self._was_woken = False
        self._is_stuck = False

    @property
    def supervisor_pid(self) -> int | None:
        return self._timer.pid if self._timer else None

    async def run(
        self, launch: Launch, forks: ForkClient, on_start: Callable[[WorkerReport], None]
    ) -> WorkerReport:
        """Run the worker under a supervisor, and return the report of its exit.

        Raises OSError if it cannot have a supervisor.
        """
        acquired = await forks.acquire(leave_spare=bool(launch.user))
        pid, supervisor = acquired.timer.pid, acquired.stream
        with ExitStack() as hang_up:
            hang_up.callback(supervisor.close)
            if self._is_abandoned:
                return self._ended(Exit(lost=True, reason="ended with its node's agent"))
            if self._term_at <= time.monotonic() or self._notice_signal is not None:
                return self._ended(Exit(never_started=True, reason="was stopped before it began"))
            if self.cgroup is not None:
                self.cgroup.add_supervisor(pid)
            self._supervisor, self._timer = supervisor, acquired.timer
            # A download may wait for the controller, and a stop order interrupts it.
            self._start_within = math.inf if launch.is_shipped else _START_TIMEOUT
            supervisor.send(launch)
            self._send_stop()
            try:
                while True:
                    message, payload = await supervisor.receive()
                    if (report := expect(message, WorkerReport)).exit is not None:
                        break
                    self.report, self._start_within = report, math.inf
                    on_start(report)
            except OSError:
                ending = await (self._kill_supervisor(pid) if self._is_stuck else self._clean_up())
                self._files.remove_scratch(self._files.scratch(launch.worker))
                return self._files.read_report(launch.worker) or self._ended(ending)
            if payload == READY and not self._is_abandoned and self.cgroup is None:
                hang_up.pop_all()
                forks.release(acquired)
        if self.kill_reason and report.exit.code != 0:
            return replace(
                report, exit=replace(report.exit, reason=self.kill_reason, out_of_memory=True)
            )
        return report

    def stop(self, stop: Stop) -> None:
        now = time.monotonic()
        self._term_at = min(self._term_at, now + stop.term_in)
        self._kill_at = min(self._kill_at, now + stop.kill_in)
        self._notice_signal = self._notice_signal or stop.notice_signal
        self._why = stop.why or self._why
        self._send_stop()

    def pass_on(self, order: Signal | StartExec | Note) -> None:
        """Give the supervisor an order that only a worker which has started can take."""
        if self._supervisor is not None and self.report.pid is not None and not self._is_abandoned:
            self._supervisor.send(order)

    def abandon(self) -> None:
        """Have the worker killed at once and counted as lost, because the agent is stopping."""
        self._is_abandoned = True
        if self._supervisor is not None:
            with suppress(OSError):
                self._supervisor.write_eof()

    def check(self) -> None:
        """Give up on a supervisor that is frozen or does not obey. Call it once per interval."""
        if self._supervisor is None or self._timer is None or self._is_stuck:
            return
        is_due = self._is_abandoned or time.monotonic() >= self._kill_at
        self._overdue_for += freezes.CHECK_INTERVAL if is_due else 0.0
        self._start_within -= freezes.CHECK_INTERVAL
        timeout = freezes.SHORT_TIMEOUT if is_due else freezes.SUPERVISOR_TIMEOUT
        is_frozen = self._timer.check() > timeout
        pid = self.report.pid
        if is_frozen and not self._was_woken and pid is not None and processes.has_exited(pid):
            # Only the supervisor has the exit code and the last output of this finished work.
            self._was_woken = True
            with suppress(OSError):
                os.kill(self._timer.pid, signal.SIGCONT)
        elif is_frozen or self._overdue_for > _STOP_TIMEOUT or self._start_within < 0:
            self._is_stuck = True
            self._supervisor.abort()

    def _send_stop(self) -> None:
        if self._supervisor is not None and self._kill_at < math.inf and not self._is_abandoned:
            now = time.monotonic()
            term_in, kill_in = self._term_at - now, self._kill_at - now
            stop = Stop(self.report.worker, term_in, kill_in, self._notice_signal, self._why)
            self._supervisor.send(stop)

    async def _kill_supervisor(self, pid: int) -> Exit:
        """Kill a stuck supervisor after all of its worker's processes, and return the exit."""
        ending = UNKILLABLE
        for _ in range(round(KILL_TIMEOUT / _KILL_INTERVAL)):
            if not processes.kill_descendants(pid):
                reason = "was killed, because the process that watched it was frozen"
                if self._kill_at < math.inf:
                    ending = replace(_KILLED, signalled=True, reason=reason)
                else:
                    ending = Exit(lost=True, reason=reason)
                break
            await asyncio.sleep(_KILL_INTERVAL)
        processes.kill_tree(pid)
        return ending

    async def _clean_up(self) -> Exit:
        """Kill what a dead supervisor left running, and return the worker's exit once it is gone.

        Until then it may hold a GPU, or a port, that its replacement needs.
        """
        # The fork server does this too, and more thoroughly, unless it is dead or frozen.
        dying = set()
        if self.report.pid is not None:
            dying.add(self.report.pid)
            with suppress(OSError):
                os.killpg(self.report.pid, signal.SIGKILL)
        scratch = str(self._files.scratch(self.report.worker))
        for _ in range(round(KILL_TIMEOUT / _KILL_INTERVAL)):
            found = processes.kill_descendants_with(environment.SCRATCH, scratch)
            dying = found | {pid for pid in dying if not processes.has_exited(pid)}
            if not dying:
                reason = "was killed, because the process that watched it died"
                return replace(_KILLED, reason=reason)
            await asyncio.sleep(_KILL_INTERVAL)
        return UNKILLABLE

    def _ended(self, ending: Exit) -> WorkerReport:
        return replace(self.report, exit=ending)
