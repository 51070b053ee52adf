"""The agent's table of its node's workers."""

import asyncio
import errno
import os
import resource
from collections.abc import Callable
from contextlib import AsyncExitStack, closing
from pathlib import Path

from msgspec.structs import replace

from shoal.errors import ShoalError
from shoal.node import freezes, limits, memory, processes
from shoal.node.cgroups.node_cgroups import FILES_PER_WORKER, open_cgroups
from shoal.node.files import NodeFiles
from shoal.node.fork_client import MAX_REQUESTS, ForkClient
from shoal.node.ports import ReservedPort
from shoal.node.running_worker import RunningWorker
from shoal.node.worker_variables import worker_variables
from shoal.protocol.messages import Launch, Note, Signal, StartExec, Stop, WorkerReport
from shoal.records.jobs import Exit, WorkerId
from shoal.util.open_files import raise_open_files_limit
from shoal.util.units import format_size

_MEMORY_INTERVAL = 0.1
# The agent acts this fraction of the node's memory before the engine would.
_MEMORY_MARGIN = 0.03


class Workers:
    """Starts, stops and reports on the workers of one node.

    Starting a worker is idempotent, also across restarts of the agent.
    """

    def __init__(
        self,
        files: NodeFiles,
        send_report: Callable[[WorkerReport], None],
        import_path: Path | None,
    ) -> None:
        self._import_path = import_path
        self._files = files
        self._send_report = send_report
        self._running: dict[WorkerId, RunningWorker] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._unwritten: dict[WorkerId, WorkerReport] = {}  # exit reports that are not on disk
        self._cgroups, self.limits = open_cgroups(files.root)
        self._forks = ForkClient(files, open_files=raise_open_files_limit())
        # Descriptors that workers may not use up, or the agent could not even read a log.
        self._reserved_files = len(os.listdir("/proc/self/fd")) + MAX_REQUESTS + 4
        self._ports = 0

    @property
    def running(self) -> list[WorkerId]:
        return list(self._running)

    def is_running(self, worker: WorkerId) -> bool:
        return worker in self._running

    def supervisor_of(self, worker: WorkerId) -> int | None:
        """Return the pid of the process under which all of a running worker's processes are."""
        running = self._running.get(worker)
        return running.supervisor_pid if running else None

    def launch(self, launch: Launch) -> None:
        worker = launch.worker
        if worker in self._running or worker in self._unwritten or self._files.log(worker).exists():
            self.report(worker)
            return
        running = self._running[worker] = RunningWorker(self._files, worker)
        self._ports += launch.pick_port
        has_room = self._files_in_use() <= resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        task = asyncio.create_task(self._run(running, launch, has_room))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def report(self, worker: WorkerId) -> None:
        """Send the controller a worker's latest report. An unknown worker is reported as lost."""
        if worker in self._running:
            self._send_report(self._running[worker].report)
            return
        report = self._unwritten.get(worker) or self._files.read_report(worker)
        lost = Exit(lost=True, reason="was not found when its node came back")
        self._send_report(report or WorkerReport(worker, exit=lost))

    def stop(self, stop: Stop) -> None:
        if running := self._running.get(stop.worker):
            running.stop(stop)

    def pass_on(self, order: Signal | StartExec | Note) -> None:
        if running := self._running.get(order.worker):
            running.pass_on(order)

    async def close(self) -> None:
        """End every worker at once, and wait until they are gone. `monitor` bounds the wait."""
        for running in self._running.values():
            running.abandon()
        await asyncio.gather(*self._tasks)
        await self._forks.close()
        if self._cgroups is not None:
            self._cgroups.close()

    async def monitor(self) -> None:
        """Kill the fork servers and supervisors that are frozen, until cancelled."""
        while True:
            await asyncio.sleep(freezes.CHECK_INTERVAL)
            self._forks.check()
            for running in self._running.values():
                running.check()

    async def clean_up_after_earlier_agents(self) -> None:
        """Kill the frozen processes of earlier agents, and remove their workers' scratch.

        Start it before any launch. Processes that are not frozen end by themselves.
        """
        leftovers = self._files.all_scratch()
        if self._cgroups is not None:
            await self._cgroups.remove_leftovers()
        await asyncio.sleep(freezes.CHECK_INTERVAL)
        earlier = set(processes.running_module("shoal.node.fork_server", self._files.root))
        earlier -= set(processes.descendants(os.getpid()))
        timers = [freezes.FreezeTimer(pid) for pid in earlier]
        while timers := [timer for timer in timers if not processes.has_exited(timer.pid)]:
            for timer in timers:
                if timer.check() > freezes.SHORT_TIMEOUT:
                    processes.kill_tree(timer.pid)
            await asyncio.sleep(freezes.CHECK_INTERVAL)
        for directory in leftovers:
            await asyncio.to_thread(self._files.remove_scratch, directory)

    async def guard_memory(self, threshold: float) -> None:
        """Kill the largest worker whenever the node's memory nears the fraction `threshold`."""
        while True:
            await asyncio.sleep(_MEMORY_INTERVAL)
            if self._running and not any(each.kill_reason for each in self._running.values()):
                used, total = memory.node_usage()
                if used > (threshold - _MEMORY_MARGIN) * total and not self._free_memory(total):
                    await asyncio.sleep(freezes.CHECK_INTERVAL)  # measuring workers is costly

    def _free_memory(self, total: int) -> bool:
        """Kill the largest worker. False if the workers are too small to be what fills the node."""
        sizes = {
            (running, pid): memory.used_by(processes.descendants(pid))
            for running in self._running.values()
            if (pid := running.supervisor_pid) is not None
        }
        if sum(sizes.values()) < _MEMORY_MARGIN * total:
            return False
        running, pid = largest = max(sizes, key=sizes.__getitem__)
        running.kill_reason = (
            f"was killed because its node was running out of memory. It was the largest worker "
            f"there, with {format_size(sizes[largest])} of {format_size(total)} (use less, or "
            "reserve it with --memory)"
        )
        processes.kill_descendants(pid)
        return True

    async def _run(self, running: RunningWorker, launch: Launch, has_room: bool) -> None:
        worker = launch.worker
        try:
            async with AsyncExitStack() as cleanup:
                self._files.job(worker.job).mkdir(parents=True, exist_ok=True)
                self._files.log(worker).touch()
                if not has_room:
                    raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
                port = (
                    cleanup.enter_context(closing(ReservedPort())).port if launch.pick_port else 0
                )
                if self._cgroups is not None:
                    confined = self._cgroups.confine(launch)
                    launch, running.cgroup = await cleanup.enter_async_context(confined)
                if launch.user:
                    self._files.make_workspace(worker.job)
                variables = worker_variables(launch, self._files, self._import_path, port)
                launch = replace(launch, environment=variables)
                report = await running.run(launch, self._forks, self._send_report)
                if running.cgroup is not None and report.exit is not None:
                    ending = running.cgroup.explain(report.exit)
                    if ending != report.exit:
                        running.kill_reason = ending.reason
                        report = replace(report, exit=ending)
        except (OSError, ShoalError) as error:
            reason = f"could not start on its node: {self._explain(error, launch)}"
            report = WorkerReport(worker, exit=Exit(never_started=True, reason=reason))
        del self._running[worker]
        self._ports -= launch.pick_port
        if running.kill_reason or not self._files.has_report(worker):
            self._unwritten[worker] = report
        self._send_report(report)

    def _files_in_use(self) -> int:
        each = 1 if self._cgroups is None else 1 + FILES_PER_WORKER
        return self._reserved_files + self._ports + each * len(self._running)

    def _explain(self, error: Exception, launch: Launch) -> str:
        if isinstance(error, OSError) and error.errno == errno.EMFILE:
            started = sum(worker.job == launch.worker.job for worker in self._running)
            to_come = limits.job_size(launch) - started
            return limits.too_few_open_files(self._files_in_use() + to_come)
        if limits.is_out_of_processes(error):
            return limits.too_few_processes(limits.job_size(launch))
        return str(error)
