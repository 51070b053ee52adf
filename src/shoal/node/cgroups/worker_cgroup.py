"""One worker's cgroup: its limits, and what it means for the worker's exit to have met one."""

import signal
from collections.abc import Collection
from contextlib import suppress

from msgspec.structs import replace

from shoal.node.cgroups.cgroup import Cgroup
from shoal.protocol.environment import MAX_PROCESSES
from shoal.protocol.messages import Launch
from shoal.records.jobs import Exit
from shoal.util.units import format_size

_CPU_PERIOD = 100_000  # microseconds
_MIN_CPU_QUOTA = 1000
_WEIGHT_PER_CPU, _MAX_WEIGHT = 32, 10_000
# Threads count, and libraries start one for each core of the machine in every process.
_MIN_PROCESSES, _PROCESSES_PER_CPU = 4096, 1024
HIGHEST_PROCESS_LIMIT = 1 << 22  # the kernel's


def settings(launch: Launch, max_processes: int | None) -> dict[str, int | str]:
    """Return what to write to each file of a worker's cgroup."""
    cpus = launch.cpu_limit
    processes = max_processes or max(_MIN_PROCESSES, round(cpus * _PROCESSES_PER_CPU))
    values: dict[str, int | str] = {
        "pids.max": min(processes, HIGHEST_PROCESS_LIMIT),
        "cpu.weight": min(max(round(cpus * _WEIGHT_PER_CPU), 1), _MAX_WEIGHT),
    }
    if cpus:
        values["cpu.max"] = f"{max(round(cpus * _CPU_PERIOD), _MIN_CPU_QUOTA)} {_CPU_PERIOD}"
    if launch.memory_limit:
        values |= {"memory.max": launch.memory_limit, "memory.swap.max": 0}
    return values


class WorkerCgroup:
    """The cgroup of one worker. Its supervisor is in it too, so all that this forks is."""

    def __init__(self, cgroup: Cgroup, memory_limit: int) -> None:
        self.cgroup = cgroup
        self._memory_limit = memory_limit
        self._supervisor: int | None = None

    def limit(self, values: dict[str, int | str], controllers: Collection[str]) -> None:
        for name, value in values.items():
            if name.partition(".")[0] in controllers:
                with suppress(FileNotFoundError):  # a kernel may lack swap, or quotas of CPU
                    self.cgroup.write(name, value)

    def add_supervisor(self, pid: int) -> None:
        self._supervisor = pid
        self.cgroup.add(pid)

    def kill_if_out_of_memory(self) -> None:
        """Kill the rest of the worker if the kernel has killed a part of it.

        memory.oom.group would take the supervisor too, and the worker's last output with it.
        """
        if self.cgroup.count("memory.events", "oom_kill"):
            self.cgroup.kill(spare=self._supervisor)

    def explain(self, ending: Exit) -> Exit:
        """Return the worker's exit with the limit that it met, if any."""
        if self.cgroup.count("memory.events", "oom_kill"):
            reason = (
                "was killed by the kernel because its node ran out of memory (use less, or "
                "reserve it with --memory)"
            )
            if self._memory_limit and self.cgroup.count("memory.events", "oom"):
                limit = format_size(self._memory_limit)
                reason = f"was killed for using memory over its limit of {limit} (raise --memory)"
            # A script may have gone on without the program that was killed, and exited with 0.
            return replace(
                ending, code=None, signal=int(signal.SIGKILL), reason=reason, out_of_memory=True
            )
        has_failed = ending.code != 0 and not (ending.signalled or ending.lost)
        if has_failed and self.cgroup.count("pids.events", "max"):
            limit = "".join(self.cgroup.words("pids.max"))
            return replace(
                ending,
                reason=f"{ending} after it reached its limit of {limit} processes and threads "
                f"(start fewer, or have {MAX_PROCESSES} raised on its node)",
            )
        return ending
