"""How busy and how full this machine's GPUs are, through NVML."""

import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from shoal.errors import Unavailable
from shoal.node.gpus import MachineGpus
from shoal.records.measured import GpuReading

# NVML's figure covers at most the last second, so a longer interval would miss work.
_INTERVAL = 1.0
_STALE_AFTER = 15.0


class GpuCounters(NamedTuple):
    """A GPU's latest reading, and its measured and its busy seconds so far."""

    reading: GpuReading
    seconds: float = 0.0
    busy_seconds: float = 0.0


class GpuMeter:
    """Polls the GPUs in a thread of its own, since a call of NVML can hang on a broken GPU."""

    def __init__(self, stopped: threading.Event) -> None:
        self.is_absent = False  # NVML finds no GPU
        self._stopped = stopped
        self._machine: MachineGpus | None = None
        self._counters: dict[str, GpuCounters] = {}
        self._read_at = 0.0

    def start(self) -> None:
        threading.Thread(target=self._poll, name="gpu-meter", daemon=True).start()

    def all(self) -> list[GpuCounters]:
        return self.of(list(self._counters))

    def of(self, gpus: Sequence[int | str]) -> list[GpuCounters]:
        """Return the counters of these GPUs, which may be named by Ray's ids."""
        if self.is_absent:
            return []
        counters, names = self._counters, list(map(str, gpus))
        if self._machine is not None and not counters.keys() >= set(names):
            with suppress(Unavailable):
                names = self._machine.granted(gpus)
        found = [counters.get(name) or GpuCounters(GpuReading(name)) for name in names]
        if time.monotonic() - self._read_at > _STALE_AFTER:
            return [each._replace(reading=GpuReading(each.reading.name)) for each in found]
        return found

    def _poll(self) -> None:
        import pynvml  # slow to load

        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError:
            self.is_absent = True
            return
        try:
            self._machine = MachineGpus()
            handles = _handles(pynvml)
            while not self._stopped.is_set():
                self._count([_read(pynvml, handles.get(n), n) for n in self._machine.names])
                self._stopped.wait(_INTERVAL)
        finally:
            with suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()

    def _count(self, readings: list[GpuReading]) -> None:
        now, counters = time.monotonic(), {}
        for reading in readings:
            _, seconds, busy = self._counters.get(reading.name) or GpuCounters(reading)
            if reading.busy is not None and (passed := now - self._read_at) <= _STALE_AFTER:
                seconds, busy = seconds + passed, busy + passed * reading.busy
            counters[reading.name] = GpuCounters(reading, seconds, busy)
        self._counters, self._read_at = counters, now


def _handles(nvml: Any) -> dict[str, Any]:
    """Return the handles of the GPUs that answer, by UUID."""
    handles = {}
    with suppress(nvml.NVMLError):
        for index in range(nvml.nvmlDeviceGetCount()):
            with suppress(nvml.NVMLError):
                handle = nvml.nvmlDeviceGetHandleByIndex(index)
                handles[os.fsdecode(nvml.nvmlDeviceGetUUID(handle))] = handle
    return handles


def _read(nvml: Any, handle: Any, name: str) -> GpuReading:
    if handle is None:
        return GpuReading(name)
    busy = used = total = None
    # Some GPUs give one figure and not the other.
    with suppress(nvml.NVMLError):
        busy = nvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
    with suppress(nvml.NVMLError):
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
        used, total = memory.used, memory.total
    return GpuReading(name, busy, used, total)
