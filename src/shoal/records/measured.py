"""Records of what workers and jobs really use, as their nodes measure it."""

from msgspec import Struct, field

# Field names are spelt out so that renaming an attribute cannot change what is stored or sent.


class Use(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What one attempt of a worker has used so far, or several attempts together.

    `gpu_seconds` is for how long its GPUs were measured, and `gpu_busy_seconds` the part of that in
    which they ran a kernel. The peaks are those of one worker, and of one GPU.
    """

    cpu_seconds: float = field(name="cpu_seconds", default=0.0)
    peak_memory: int = field(name="peak_memory", default=0)
    gpu_seconds: float = field(name="gpu_seconds", default=0.0)
    gpu_busy_seconds: float = field(name="gpu_busy_seconds", default=0.0)
    peak_gpu_memory: int = field(name="peak_gpu_memory", default=0)

    def __add__(self, other: "Use") -> "Use":
        return Use(
            cpu_seconds=self.cpu_seconds + other.cpu_seconds,
            peak_memory=max(self.peak_memory, other.peak_memory),
            gpu_seconds=self.gpu_seconds + other.gpu_seconds,
            gpu_busy_seconds=self.gpu_busy_seconds + other.gpu_busy_seconds,
            peak_gpu_memory=max(self.peak_gpu_memory, other.peak_gpu_memory),
        )

    def __sub__(self, other: "Use") -> "Use":
        """Take back times that were added. The peaks stay."""
        return self + Use(
            cpu_seconds=-other.cpu_seconds,
            gpu_seconds=-other.gpu_seconds,
            gpu_busy_seconds=-other.gpu_busy_seconds,
        )

    def merged(self, other: "Use") -> "Use":
        """Combine two measurements of the same attempt. Neither is ever too high."""
        return Use(**{n: max(getattr(self, n), getattr(other, n)) for n in self.__struct_fields__})


NO_USE = Use()


class GpuReading(Struct, frozen=True):
    """NVML's latest figures for one GPU. They are None if it does not answer.

    `busy` is the fraction of the time in which it ran a kernel.
    """

    name: str = field(name="name")
    busy: float | None = field(name="busy", default=None)
    memory_bytes: int | None = field(name="memory_bytes", default=None)
    total_memory_bytes: int | None = field(name="total_memory_bytes", default=None)


class WorkerReading(Struct, frozen=True, omit_defaults=True):
    """One measurement of a running worker, `age` seconds after it started.

    `cpu_activity` is CPU seconds that rise with all work, and may count some twice. The total in
    `use` can stand still when a process that nobody waits for has taken its time with it.
    `gpus` is empty on a node where NVML finds none.
    """

    age: float = field(name="age")
    use: Use = field(name="use")
    cpu_activity: float = field(name="cpu_activity")
    memory: int = field(name="memory")
    gpus: tuple[GpuReading, ...] = field(name="gpus", default=())


class UsePoint(Struct, frozen=True, array_like=True):
    """A point of a job's history, `offset` seconds after its submission.

    The times are totals so far, and the sizes are the highest since the point before.
    """

    offset: float
    cpu_seconds: float
    gpu_busy_seconds: float
    memory: int
    gpu_memory: int
