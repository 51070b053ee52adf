"""Text that sets what a job really used beside what it asked for."""

from collections.abc import Iterable

from shoal.protocol.api import GpuUsage, JobStatus
from shoal.util.units import format_duration, format_size

_GPUS_SHOWN = 16


def usage_details(job: JobStatus) -> dict[str, str]:
    """Return labelled lines on a job's use. Those with nothing measured are empty."""
    return {
        "cpu used": _cpu(job),
        "memory used": _memory(job),
        "gpu used": _gpu(job),
        "gpus now": gpus_now(job.usage.gpus),
    }


def gpus_now(gpus: Iterable[GpuUsage]) -> str:
    """Format GPUs' present use, as in "97% with 3 GiB, 0% with 0 B"."""
    each = [
        ("unknown" if gpu.busy is None else f"{gpu.busy:.0%}")
        + ("" if gpu.memory_bytes is None else f" with {format_size(gpu.memory_bytes)}")
        for gpu in gpus
    ]
    rest = f" and {len(each) - _GPUS_SHOWN} more" if len(each) > _GPUS_SHOWN else ""
    return ", ".join(each[:_GPUS_SHOWN]) + rest


def _cpu(job: JobStatus) -> str:
    seconds = job.usage.cpu_seconds
    if not (seconds or job.usage.peak_memory_bytes):
        return ""
    text = format_duration(round(seconds, 2) if seconds < 60 else round(seconds))
    if job.worker_seconds < 1:
        return text
    mean, asked = seconds / job.worker_seconds, job.per_worker.cpus
    return f"{text}; a worker kept {mean:.2f} CPUs busy on average, of {asked:g} asked for"


def _memory(job: JobStatus) -> str:
    usage, asked = job.usage, job.per_worker.memory
    if not usage.peak_memory_bytes:
        return ""
    text = f"{format_size(usage.peak_worker_memory_bytes)} at a worker's peak, "
    text += f"of {format_size(asked)} asked for" if asked else "with no --memory asked for"
    if job.max_workers > 1 and usage.peak_memory_bytes > usage.peak_worker_memory_bytes:
        text += f"; {format_size(usage.peak_memory_bytes)} in all workers at once"
    return text


def _gpu(job: JobStatus) -> str:
    usage, parts = job.usage, []
    if usage.gpu_busy is not None:
        parts.append(f"busy {usage.gpu_busy:.0%} of the time")
    if usage.peak_gpu_memory_bytes is not None:
        parts.append(f"{format_size(usage.peak_gpu_memory_bytes)} at a GPU's peak")
    return ", ".join(parts)
