"""The kernel's own count of what a worker's processes used, which is complete once they end."""

import resource

from shoal.records.measured import Use


class ReapedUse:
    """The sum of what the children that a supervisor has reaped used, with their descendants."""

    def __init__(self) -> None:
        self.total = Use()

    def add(self, usage: resource.struct_rusage) -> None:
        seconds = round(usage.ru_utime + usage.ru_stime, 6)
        self.total += Use(cpu_seconds=seconds, peak_memory=usage.ru_maxrss << 10)
