"""The config's `[notify]` command, which is run for each job that ends."""

import asyncio
import logging
import os
import signal
import subprocess
import tempfile
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from shoal.config.model import Notify
from shoal.errors import ShoalError
from shoal.lifecycle import Effects
from shoal.protocol.api import JobStatus
from shoal.protocol.codec import encode
from shoal.records.arrays import index_of
from shoal.records.jobs import JobState
from shoal.util.units import counted, format_duration

logger = logging.getLogger(__name__)

MAX_RUNNING = 4
MAX_PENDING = 10_000
_ENDINGS = {f"job_{state}" for state in JobState if state.is_final}
_LOGGED_BYTES = 500
_LOGGED_JOBS = 100


class Notifier:
    """Runs the `[notify]` command with each ended job's status on its stdin, at most once.

    Nothing of a job reaches the command in any other way. Pending runs are kept in memory only.
    """

    def __init__(self, settings: Notify | None) -> None:
        self.settings = settings
        self._pending = asyncio.Queue[str](MAX_PENDING)
        self._running: dict[str, subprocess.Popen[bytes] | None] = {}
        self._threads = ThreadPoolExecutor(MAX_RUNNING)  # even a start can block, on a dead mount
        self._is_closed = False

    def note_endings(self, effects: Effects) -> None:
        """Queue a run for each job that a commit ends. An array's elements have none."""
        if self.settings is None:
            return
        for event in effects.events:
            if event.type in _ENDINGS and index_of(event.job) is None:
                if self._pending.full():
                    logger.warning("[notify] skips job %s: %d are pending", event.job, MAX_PENDING)
                else:
                    self._pending.put_nowait(event.job)

    async def run(self, status_of: Callable[[str], Awaitable[JobStatus]]) -> None:
        """Work off the pending runs until cancelled, and then kill those under way."""
        try:
            await asyncio.gather(*(self._work(status_of) for _ in range(MAX_RUNNING)))
        finally:
            self._close()

    async def _work(self, status_of: Callable[[str], Awaitable[JobStatus]]) -> None:
        loop = asyncio.get_running_loop()
        while True:
            job = await self._pending.get()
            if (settings := self.settings) is None:
                continue
            self._running[job] = None
            try:
                text = encode(await status_of(job)) + b"\n"
                fault = await loop.run_in_executor(self._threads, self._call, settings, job, text)
            except (OSError, ValueError, ShoalError) as error:
                fault = f"could not start: {error}"
            del self._running[job]
            if fault:
                logger.warning("the [notify] command for job %s %s", job, fault)

    def _call(self, settings: Notify, job: str, text: bytes) -> str:
        """Run the command to its end, and return what went wrong, if anything did."""
        # Files and not pipes, so that nothing depends on what the command reads or leaves open.
        with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as stderr:
            stdin.write(text)
            stdin.seek(0)
            process = self._running[job] = subprocess.Popen(
                settings.command,
                cwd=settings.directory,
                stdin=stdin,
                stdout=subprocess.DEVNULL,
                stderr=stderr,
                start_new_session=True,
            )
            try:
                code = process.wait(0 if self._is_closed else settings.timeout)
            except subprocess.TimeoutExpired:
                _kill(process)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(1)
                return f"was killed after {format_duration(settings.timeout)}"
            if code == 0:
                return ""
            stderr.seek(max(0, stderr.seek(0, os.SEEK_END) - _LOGGED_BYTES))
            said = stderr.read(_LOGGED_BYTES).decode(errors="replace").strip()
        ending = f"exited with code {code}" if code > 0 else f"was killed by signal {-code}"
        return f"{ending}: {said!r}" if said else ending

    def _close(self) -> None:
        self._is_closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in filter(None, list(self._running.values())):
            _kill(process)
        left = [*self._running, *(self._pending.get_nowait() for _ in range(self._pending.qsize()))]
        if left:
            jobs, ids = counted(len(left), "job"), ", ".join(left[:_LOGGED_JOBS])
            logger.warning("the [notify] command is given up for %s: %s", jobs, ids)


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.returncode is None:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
