"""What a job has really used, in the form that clients receive."""

from itertools import pairwise

from shoal.lifecycle import Cluster, Job, measured
from shoal.protocol.api import GpuUsage, JobUsage, UsagePoint
from shoal.records.measured import GpuReading
from shoal.util import clock


def usage_of(job: Job, cluster: Cluster) -> JobUsage:
    """Return a job's use. An array has the sum of its elements' times, and their highest peaks."""
    total = measured.total_use(job)
    peak, memory = measured.peak_memory(job, total), measured.present_memory(job)
    for element in cluster.arrays.elements(job.id) if job.array else ():
        own = measured.total_use(element)
        total, peak = total + own, max(peak, measured.peak_memory(element, own))
        memory += measured.present_memory(element)
    has_gpus = bool(total.gpu_seconds or total.peak_gpu_memory)
    return JobUsage(
        cpu_seconds=round(total.cpu_seconds, 3),
        peak_memory_bytes=peak,
        peak_worker_memory_bytes=total.peak_memory,
        memory_bytes=memory,
        gpu_busy_seconds=round(total.gpu_busy_seconds, 3) if total.gpu_seconds else None,
        gpu_busy=_share(total.gpu_busy_seconds, total.gpu_seconds) if total.gpu_seconds else None,
        peak_gpu_memory_bytes=total.peak_gpu_memory if has_gpus else None,
        gpus=tuple(
            gpu_usage(gpu, job.id, slot)
            for slot, reading in sorted(job.readings.items())
            for gpu in reading.gpus
        ),
    )


def gpu_usage(gpu: GpuReading, job: str | None, worker: int | None) -> GpuUsage:
    return GpuUsage(gpu.name, gpu.busy, gpu.memory_bytes, gpu.total_memory_bytes, job, worker)


def history_of(job: Job) -> list[UsagePoint]:
    """Return a job's use over time, in Unix time."""
    submitted_at = job.submitted_at + (0.0 if job.state.is_final else clock.offset())
    return [
        UsagePoint(
            time=submitted_at + point.offset,
            cpus=_share(point.cpu_seconds - before.cpu_seconds, span),
            gpus=_share(point.gpu_busy_seconds - before.gpu_busy_seconds, span),
            memory_bytes=point.memory,
            gpu_memory_bytes=point.gpu_memory,
        )
        for before, point in pairwise(job.history)
        if (span := point.offset - before.offset) > 0
    ]


def _share(seconds: float, span: float) -> float:
    return round(max(0.0, seconds) / span, 3)
