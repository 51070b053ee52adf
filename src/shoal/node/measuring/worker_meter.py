"""The running totals of what one worker uses."""

import time
from collections.abc import Sequence

from msgspec.structs import replace

from shoal.node import memory
from shoal.node.measuring.gpu_meter import GpuCounters
from shoal.node.measuring.process_table import TICKS_PER_SECOND, Stat, read_sizes, read_stat
from shoal.records.measured import Use, WorkerReading

# Dividing shared pages among processes is slow, so it waits until their size has moved this much.
_SIZE_TOLERANCE = 0.02
# It is also repeated after this many seconds of work, since a write to a shared page moves no size.
_SHARES_INTERVAL = 30.0
_SUPERVISOR_GROWTH = 1.25


class WorkerMeter:
    """Measures the processes under one supervisor, whose counters at the start are `supervisor`.

    Memory is counted as for the worker's limit: without mapped files, and a shared page once.
    """

    def __init__(self, supervisor: Stat, gpus: Sequence[int | str]) -> None:
        self.supervisor, self.gpus = supervisor, gpus
        self._started_at = self._shares_at = time.monotonic()
        self._use = Use()
        self._ticks = self._activity = 0
        self._stats: set[Stat] = set()
        self._mapped: dict[int, int] = {}  # the most of files that each process has had resident
        self._most_mapped = self._memory = self._resident = 0
        self._gpus_before: dict[str, GpuCounters] = {}

    def measure(self, pids: list[int], gpus: list[GpuCounters]) -> WorkerReading:
        """Read these processes, in which ancestors come first, and return the totals."""
        # A child that ends meanwhile is missed for once. In the other order it would count twice.
        supervisor = read_stat(self.supervisor.pid) or self.supervisor
        stats = [stat for stat in map(read_stat, pids) if stat is not None]
        ticks = supervisor.reaped_ticks - self.supervisor.reaped_ticks
        ticks += sum(stat.own_ticks + stat.reaped_ticks for stat in stats)
        self._activity += max(0, ticks - self._ticks)
        self._ticks = ticks
        if self._stats != set(stats):
            peak = self._measure_memory(stats)
            self._use = self._use.merged(Use(peak_memory=peak))
        if ticks / TICKS_PER_SECOND > self._use.cpu_seconds:
            self._use = replace(self._use, cpu_seconds=ticks / TICKS_PER_SECOND)
        for gpu in gpus:
            self._count_gpu(gpu)
        return WorkerReading(
            age=round(time.monotonic() - self._started_at, 3),
            use=self._use,
            cpu_activity=self._activity / TICKS_PER_SECOND,
            memory=self._memory,
            gpus=tuple(gpu.reading for gpu in gpus),
        )

    def final(self, reaped: Use) -> Use:
        """Return the totals of a worker that has ended, given the kernel's count of its processes.

        The kernel's peak includes mapped files, and is never below the supervisor's own size,
        which the command had until its exec. So it counts only as far as it says something new.
        """
        peak = reaped.peak_memory
        if self._use.peak_memory:
            is_inherited = peak <= _SUPERVISOR_GROWTH * self.supervisor.resident
            peak = 0 if is_inherited else peak - self._most_mapped
        return self._use.merged(replace(reaped, peak_memory=peak))

    def _measure_memory(self, stats: list[Stat]) -> int:
        """Update the present use of memory, and return the highest that it is known to have had."""
        peak, now = 0, time.monotonic()
        self._mapped = {stat.pid: self._mapped.get(stat.pid, 0) for stat in stats}
        for stat in set(stats) - self._stats:
            highest, mapped = read_sizes(stat.pid)
            mapped = self._mapped[stat.pid] = max(self._mapped[stat.pid], mapped)
            peak, self._most_mapped = max(peak, highest - mapped), max(self._most_mapped, mapped)
        self._stats = set(stats)
        resident = sum(stat.resident for stat in stats)
        has_moved = abs(resident - self._resident) > _SIZE_TOLERANCE * self._resident
        if has_moved or now > self._shares_at + _SHARES_INTERVAL:
            self._resident, self._shares_at = resident, now
            self._memory = memory.used_by(stat.pid for stat in stats)
        return max(peak, self._memory)

    def _count_gpu(self, gpu: GpuCounters) -> None:
        before = self._gpus_before.get(gpu.reading.name, gpu)
        self._gpus_before[gpu.reading.name] = gpu
        self._use += Use(
            gpu_seconds=gpu.seconds - before.seconds,
            gpu_busy_seconds=gpu.busy_seconds - before.busy_seconds,
            peak_gpu_memory=gpu.reading.memory_bytes or 0,
        )
