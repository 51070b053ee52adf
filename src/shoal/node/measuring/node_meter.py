"""The agent's thread that measures all of its workers, now and then."""

import logging
import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from shoal.node.measuring.gpu_meter import GpuMeter
from shoal.node.measuring.process_table import ProcessTable, read_stat
from shoal.node.measuring.worker_meter import WorkerMeter
from shoal.protocol.messages import Heartbeat, Launch, WorkerReport
from shoal.records.jobs import WorkerId
from shoal.records.measured import Use

logger = logging.getLogger(__name__)

_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 1.0, 30.0
# The share of a core that measuring may take. It is done less often to stay within that.
_BUDGET = 0.002
# The seconds of CPU time that may be spent ahead of the budget, as when workers have just started.
_BURST = 0.1


class NodeMeter:
    """Measures a node's workers and GPUs, and passes each result to `publish`, in its own thread.

    It is a daemon thread, since reading the /proc files of a stuck process can block.
    """

    def __init__(self) -> None:
        self._stopped = threading.Event()
        self._gpus = GpuMeter(self._stopped)
        self._table = ProcessTable()
        self._launched: dict[WorkerId, tuple[int | str, ...]] = {}
        self._meters: dict[WorkerId, WorkerMeter] = {}

    def start(self, publish: Callable[[Heartbeat], None]) -> None:
        threading.Thread(target=self._run, args=[publish], name="meter", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def expect(self, launch: Launch) -> None:
        self._launched[launch.worker] = launch.gpus

    def follow(self, report: WorkerReport, supervisor: int | None) -> WorkerReport:
        """Begin to measure a worker that has started, or add the totals to its last report."""
        worker = report.worker
        if report.exit is not None:
            self._launched.pop(worker, None)
            if meter := self._meters.pop(worker, None):
                use = meter.final(report.exit.use or Use())
                return replace(report, exit=replace(report.exit, use=use))
        elif supervisor and worker not in self._meters and (stat := read_stat(supervisor)):
            self._meters[worker] = WorkerMeter(stat, self._launched.get(worker, ()))
        return report

    def measure(self) -> Heartbeat:
        meters = self._meters.copy()
        supervisors = [meter.supervisor for meter in meters.values()]
        below = self._table.descendants(supervisors) if meters else {}
        workers = tuple(
            (worker, meter.measure(below[meter.supervisor.pid], self._gpus.of(meter.gpus)))
            for worker, meter in meters.items()
        )
        return Heartbeat(workers, tuple(gpu.reading for gpu in self._gpus.all()))

    def _run(self, publish: Callable[[Heartbeat], None]) -> None:
        # The wait comes first, so that a short job's start and end share the CPU with nothing.
        if self._stopped.wait(_SHORTEST_INTERVAL):
            return
        self._gpus.start()
        interval = debt = 0.0
        while not self._stopped.wait(interval):
            began = time.thread_time()
            try:
                if (found := self.measure()).workers or found.gpus:
                    publish(found)
            except OSError as error:  # such as no descriptor to spare
                logger.warning("the workers could not be measured: %s", error)
            debt = max(0.0, debt - interval * _BUDGET) + time.thread_time() - began
            debt = min(debt, _BURST + _LONGEST_INTERVAL * _BUDGET)
            interval = max(_SHORTEST_INTERVAL, (debt - _BURST) / _BUDGET)
