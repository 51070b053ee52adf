"""The plots of what a job uses against what it asked for."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from shoal.controller.web.dashboard.plots.shapes import Line, Mark, Plot, Unit, points_of
from shoal.protocol.api import Amount, JobStatus, UsagePoint
from shoal.resources import Resources
from shoal.util.step_function import StepFunction


class _Quantity(NamedTuple):
    title: str
    unit: Unit
    used: Callable[[UsagePoint], float]
    asked: Callable[[Amount], float]
    is_mean: bool  # over a period, and not its peak


_CPUS = _Quantity("Busy CPUs", "amount", lambda p: p.cpus, lambda a: a.cpus, True)
_MEMORY = _Quantity("Memory", "bytes", lambda p: p.memory_bytes, lambda a: a.memory, False)
_GPUS = _Quantity("Busy GPUs", "amount", lambda p: p.gpus, lambda a: a.gpus, True)
_GPU_MEMORY = _Quantity("GPU memory", "bytes", lambda p: p.gpu_memory_bytes, lambda _: 0, False)


class Measured(NamedTuple):
    """A job's measurements. The first of the periods in `points` begins at `start`."""

    start: float
    points: Sequence[UsagePoint]


def use_plots(
    size: Amount, measured: Measured, workers: StepFunction, marks: Sequence[Mark]
) -> list[Plot]:
    """Return a plot for each resource. The job asked for `size` for each of its workers."""
    start, end = measured.start, measured.points[-1].time
    x, counts = points_of(workers, start, end)
    plots = []
    for quantity in _quantities(measured.points):
        lines = [Line("used", "used", *points_of(_used(quantity, measured, workers), start, end))]
        if each := quantity.asked(size):
            lines.append(Line("asked for", "limit", x, [n and n * each for n in counts]))
        note = "It set no --memory." if quantity is _MEMORY and not each else ""
        plots.append(Plot(quantity.title, "time", quantity.unit, lines, marks, note))
    return plots


def element_use_plots(each: Resources, elements: Mapping[int, tuple[str, Measured]]) -> list[Plot]:
    """Return a plot for each resource, with a line for each element, which are given by colour."""
    if not elements:
        return []
    longest = max(measured.points[-1].time - measured.start for _, measured in elements.values())
    plots = []
    for quantity in _quantities(point for _, found in elements.values() for point in found.points):
        lines = [
            Line(
                name,
                "curve",
                [0, *(point.time - measured.start for point in measured.points)],
                list(map(quantity.used, [measured.points[0], *measured.points])),
                colour,
            )
            for colour, (name, measured) in elements.items()
        ]
        if asked := quantity.asked(Amount.of(each)):
            lines.append(Line("asked for", "limit", [0, longest], [asked, asked]))
        plots.append(Plot(quantity.title, "elapsed", quantity.unit, lines))
    return plots


def _quantities(points: Iterable[UsagePoint]) -> list[_Quantity]:
    """Leave out the GPUs unless NVML has measured some, which always have some memory in use."""
    has_gpus = any(point.gpus or point.gpu_memory_bytes for point in points)
    return [_CPUS, _MEMORY, *([_GPUS, _GPU_MEMORY] if has_gpus else [])]


def worker_size(job: JobStatus) -> Amount:
    """Return what a worker holds, on average where they hold whole nodes."""
    sizes = [worker.whole_node for worker in job.workers if worker.whole_node]
    if not sizes:
        return job.per_worker
    return Amount(
        sum(size.cpus for size in sizes) / len(sizes),
        sum(size.memory for size in sizes) // len(sizes),
        sum(size.gpus for size in sizes) // len(sizes),
    )


def _used(quantity: _Quantity, measured: Measured, workers: StepFunction) -> StepFunction:
    """Return a job's use, which is 0 while it has no workers.

    Nothing is measured while a job waits, so the period that follows a wait includes all of it.
    """
    running = StepFunction.of(zip(workers.times, (n and 1 for n in workers.values), strict=True))
    used, start = StepFunction(), measured.start
    for point in measured.points:
        value = quantity.used(point)
        if quantity.is_mean:
            value /= running.mean(start, point.time) or 1
        for time, is_running in zip(*points_of(running, start, point.time), strict=True):
            used.set(time, 0 if is_running == 0 else value)
        start = point.time
    return used
