"""The supervisor of one worker, like Slurm's slurmstepd.

It makes sure that nothing the worker started outlives the worker.
"""

import math
import os
import select
import signal
import subprocess
import time
from contextlib import suppress

from msgspec.structs import replace

from shoal.node import (
    execs,
    freezes,
    memory,
    processes,
    signalling,
    stop_notes,
)
from shoal.node.files import NodeFiles
from shoal.node.logs import LogWriter
from shoal.node.measuring.reaped import ReapedUse
from shoal.node.worker_output import WorkerOutput
from shoal.node.worker_variables import final_variables
from shoal.protocol.blocking import Channel
from shoal.protocol.framing import expect
from shoal.protocol.messages import Launch, Note, Signal, StartExec, Stop
from shoal.records.batch import Cause, SignalTarget
from shoal.records.jobs import Exit
from shoal.util.units import format_size

_MEMORY_INTERVAL = 0.25
_KILL_INTERVAL = 0.02
# After a clean exit, helpers such as a `tee` get this long to write what they still hold.
_LINGER = 0.5
_ENDED_BY_SIGTERM = (-signal.SIGTERM, 128 + signal.SIGTERM)
# The fork server watches the agent too, but may be frozen with it.
_AGENT_CHECK_INTERVAL = 5.0
# A process that is stuck in a driver or a file system, or is another user's, outlives SIGKILL.
KILL_TIMEOUT = 30.0
UNKILLABLE = Exit(lost=True, reason="could not be killed, and may still be running")
# The payload of a worker's last report, if its supervisor can take another `Launch`.
READY = b"r"


class Supervisor:
    """Starts a worker's command, logs its output, and enforces stop orders and its memory limit."""

    def __init__(self, files: NodeFiles, agent: Channel, launch: Launch, log: LogWriter) -> None:
        self._agent, self._launch, self._files = agent, launch, files
        self._signals = processes.watch_signals(signal.SIGCHLD, signal.SIGTERM)
        self._output = WorkerOutput(launch, log)
        stdout_end, stderr_end = self._output.ends
        self._switch = processes.DeadMansSwitch()  # for when nobody is left to kill the worker
        self._variables = final_variables(launch, files)
        self._execs: set[int] = set()  # the children that each serve an exec
        self._tasks: set[int] = set()  # those of them that serve a step's task
        self._started: set[tuple[str, int | None]] = set()  # the keys and tasks of all so far
        self.process = subprocess.Popen(
            launch.command,
            cwd=launch.directory,
            env=self._variables,
            stdin=subprocess.DEVNULL,
            stdout=stdout_end,
            stderr=stderr_end,
            start_new_session=True,
            umask=-1 if launch.umask is None else launch.umask,
        )
        self._switch.arm(self.process.pid)
        os.close(stdout_end)
        os.close(stderr_end)
        self._poll = select.poll()
        for descriptor in (self._signals, agent.socket.fileno(), *self._output.pipes):
            self._poll.register(descriptor, select.POLLIN)
        self._term_at = self._kill_at = self._measure_at = math.inf
        if launch.memory_limit:
            self._measure_at = time.monotonic() + _MEMORY_INTERVAL
        self._signalled = self._abandoned = self._had_notice = False
        self._termination: signalling.Termination | None = None
        self._orphan_code: int | None = None  # of the last main process to outlive its wrapper
        self._reason = ""
        self._why: str | None = ""  # which stop note is due, or None once it is written
        self._kills = 0
        self._reaped = ReapedUse()
        self._watchdog = freezes.AgentWatchdog(agent.socket, _AGENT_CHECK_INTERVAL)

    def watch(self) -> Exit:
        """Wait until the command and all its descendants have ended, and return how it exited."""
        while self.process.returncode is None or processes.has_children():
            if self._kills * _KILL_INTERVAL > KILL_TIMEOUT:
                note = b"[shoal: a process of this worker could not be killed]\n"
                self._output.log.write(note, True)
                break
            due = min(self._term_at, self._kill_at, self._measure_at, self._watchdog.due)
            for descriptor, _ in self._poll.poll(max(due - time.monotonic(), 0) * 1000):
                self._handle(descriptor)
            self._act_on_deadlines()
        self._output.finish()
        return replace(self._ending(self.process.returncode), use=self._reaped.total)

    def close(self) -> bool:
        """Undo what was set up for the worker. False if it was stopped, or is not wholly gone."""
        if self._signalled or self._abandoned or processes.has_children():
            return False
        processes.unwatch_signals(self._signals, signal.SIGCHLD, signal.SIGTERM)
        self._switch.close()
        self._output.close()
        return True

    def _handle(self, descriptor: int) -> None:
        if descriptor in self._output.pipes:
            if not self._output.copy(descriptor):
                self._poll.unregister(descriptor)
        elif descriptor == self._signals:
            if signal.SIGTERM in os.read(descriptor, 4096):
                self._abandon()
            self._reap()
        else:
            try:
                order = self._agent.receive()[0]
            except OSError:
                self._poll.unregister(descriptor)
                self._abandon()
            else:
                if isinstance(order, Signal):
                    self._signal(order)
                elif isinstance(order, Note):
                    self._note(f"[shoal: {order.text}]")
                elif isinstance(order, StartExec):
                    self._start_exec(order)
                else:
                    self._stop(expect(order, Stop))

    def _signal(self, order: Signal) -> None:
        number, target = order.number, order.target
        if target is SignalTarget.MAIN and self._launch.is_batch and self._tasks:
            target = SignalTarget.STEPS  # its command only waits for them
        if target is SignalTarget.MAIN and not (self._launch.is_batch and order.worker.slot):
            signalling.signal_main(number, self._execs)
        if target is SignalTarget.SHELL and self.process.returncode is None:
            os.kill(self.process.pid, number)
        if target in (SignalTarget.STEPS, SignalTarget.ALL):
            signalling.signal_tasks(number, self._tasks)
        if target is SignalTarget.ALL:
            processes.signal_descendants(number, self._execs)

    def _note(self, line: str) -> None:
        self._output.write(f"{line}\n".encode(), is_stderr=True)
        if self._launch.is_batch:
            stop_notes.write(self._files.scratch(self._launch.worker), "", line)

    def _start_exec(self, order: StartExec) -> None:
        if (order.key, order.task) in self._started:
            return
        worker = replace(self._launch, environment=self._variables)
        with suppress(OSError):  # the controller asks again, or gives up on it
            self._execs.add(server := execs.start(self._files, worker, order))
            self._started.add((order.key, order.task))
            if order.task is not None:
                self._tasks.add(server)

    def _stop(self, stop: Stop) -> None:
        now = time.monotonic()
        if self._why is not None:
            self._why = stop.why
        self._kill_at = min(self._kill_at, now + stop.kill_in)
        if self._termination is None:
            self._term_at = min(self._term_at, now + stop.term_in)
        if stop.notice_signal is not None and not self._had_notice:
            self._had_notice = True
            self._note_signal()
            self._signal(Signal(stop.worker, stop.notice_signal))

    def _reap(self) -> None:
        for pid, code in processes.reap(self._reaped.add):
            self._execs.discard(pid)
            self._tasks.discard(pid)
            if pid == self.process.pid and self.process.returncode is None:
                self.process.returncode = code
                # A wrapper script dies of SIGTERM at once; what it started still has its grace.
                if not self._signalled:
                    linger = _LINGER if code == 0 or self._execs else 0
                    self._kill_at = min(self._kill_at, time.monotonic() + linger)
                elif self._termination is None:
                    self._term_at = min(self._term_at, time.monotonic() + signalling.ROUND_INTERVAL)
            elif self._termination and pid in self._termination.main_pids:
                self._orphan_code = code
        has_ended = self.process.returncode is not None
        if has_ended and self._execs and processes.children() <= self._execs - self._tasks:
            self._kill_at = min(self._kill_at, time.monotonic() + _LINGER)  # only tasks have grace

    def _abandon(self) -> None:
        """Kill the worker at once and count it as lost, because the agent is gone or stopping."""
        self._reap()
        self._abandoned = self._abandoned or self.process.returncode is None
        self._kill_at = 0

    def _act_on_deadlines(self) -> None:
        self._watchdog.check_if_due()
        now = time.monotonic()
        if now >= self._measure_at:
            self._measure_at = now + _MEMORY_INTERVAL
            limit = self._launch.memory_limit
            counted = [pid for pid in processes.descendants(os.getpid()) if pid not in self._execs]
            used = memory.used_above(limit, counted)
            if used and self.process.returncode is None:
                self._reason = (
                    f"was killed for using {format_size(used)} of memory, over its limit of "
                    f"{format_size(limit)} (raise --memory)"
                )
                self._kill_at, self._measure_at, self._why = now, math.inf, Cause.MEMORY
        if self._why and now >= min(self._term_at, self._kill_at):
            if self._launch.is_batch and self.process.returncode is None:
                stop_notes.write(self._files.scratch(self._launch.worker), self._why)
            self._why = None
        if now >= self._kill_at:
            # Again and again, since a process can fork between being listed and being killed.
            self._kill_at, self._term_at = now + _KILL_INTERVAL, math.inf
            self._kills += 1
            self._note_signal()
            if processes.has_children():
                processes.signal_descendants(signal.SIGKILL)
        elif now >= self._term_at:
            self._note_signal()
            self._terminate()

    def _terminate(self) -> None:
        """Send a round of SIGTERM. Each task's server sends its own rounds, once it is told."""
        if self._termination is None:
            self._termination = signalling.Termination(self._execs)
            for server in self._tasks:
                os.kill(server, signal.SIGTERM)
        self._term_at = self._termination.advance()

    def _note_signal(self) -> None:
        """Record that the command is about to be told to stop, unless it has already ended."""
        self._reap()
        self._signalled = self._signalled or self.process.returncode is None

    def _ending(self, code: int | None) -> Exit:
        if code is None:
            return UNKILLABLE
        if self._abandoned:
            return Exit(lost=True, reason="ended with its node's agent")
        if code in _ENDED_BY_SIGTERM and self._orphan_code is not None:
            code = self._orphan_code  # it shows whether the program saved; the wrapper's does not
        output = ""
        if code != 0:
            with suppress(OSError):
                output = self._output.log.last_lines()
        return Exit(
            code=code if code >= 0 else None,
            signal=-code if code < 0 else None,
            signalled=self._signalled,
            reason=self._reason if code != 0 else "",
            out_of_memory=bool(self._reason) and code != 0,
            output=output,
        )
