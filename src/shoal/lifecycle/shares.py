"""The placement of a step's shares on a job's workers, beside the steps that already run."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence

from shoal.errors import InvalidArgument
from shoal.lifecycle.state import Job
from shoal.records.jobs import WorkerState
from shoal.records.steps import MAX_TASKS_PER_WORKER, Placement, Share, Step, StepSpec
from shoal.resources import NOTHING, Resources


def place(job: Job, spec: StepSpec, running: Iterable[Step]) -> tuple[Placement, ...] | None:
    """Return where a step can start now, or None if it must wait.

    A step without shares is placed on every worker, and takes nothing. Raises InvalidArgument if
    the step would not fit even with the job to itself.
    """
    sizes = {
        slot: worker.allocation.size_for(job.request)
        for slot, worker in sorted(job.holding.items())
        if worker.is_live and worker.allocation
    }
    if not sizes:
        return None  # between two runs
    shares = spec.shares or [Share(tasks=0, resources=NOTHING, workers=(slot,)) for slot in sizes]
    if _match([_fitting(share, sizes, sizes) for share in shares]) is None:
        raise InvalidArgument(_too_large(job, shares, sizes))
    free, tasks = dict(sizes), dict.fromkeys(sizes, 0)
    gpus = {slot: list(range(size.gpus)) for slot, size in sizes.items()}
    for step in running:
        for held in step.placements:
            if (slot := held.worker.slot) in sizes and held.worker == job.id_of(job.holding[slot]):
                tasks[slot] += held.tasks
                if not (step.overlaps or spec.overlaps):
                    free[slot] = free[slot].minus(held.resources)
                    gpus[slot] = [gpu for gpu in gpus[slot] if gpu not in held.gpus]
    slots = _match(
        [
            [
                slot
                for slot in _fitting(share, sizes, free)
                if job.holding[slot].state is WorkerState.RUNNING
                and tasks[slot] + share.tasks <= MAX_TASKS_PER_WORKER
            ]
            for share in shares
        ]
    )
    if slots is None:
        return None
    return tuple(
        Placement(
            worker=job.id_of(job.holding[slot]),
            node=job.holding[slot].node,
            tasks=share.tasks,
            resources=(amount := share.resources or sizes[slot]),
            gpus=tuple(gpus[slot][: amount.gpus]),
        )
        for share, slot in zip(shares, slots, strict=True)
    )


def _fitting(
    share: Share, sizes: Mapping[int, Resources], free: Mapping[int, Resources]
) -> list[int]:
    return [
        slot
        for slot in share.workers or sizes
        if slot in sizes and (share.resources or sizes[slot]).fits_in(free[slot])
    ]


def _match(candidates: Sequence[Sequence[int]]) -> list[int] | None:
    """Give each share a slot of its own among its candidates, or return None if none can be.

    A share takes its first free candidate. Failing that, earlier shares move to make room.
    """
    slots: list[int] = []
    holders: dict[int, int] = {}
    for new in range(len(candidates)):
        slots.append(-1)
        wanted_by: dict[int, int] = {}
        asking, found = deque([new]), None
        while asking and found is None:
            for slot in candidates[share := asking.popleft()]:
                if slot not in wanted_by:
                    wanted_by[slot] = share
                    if slot not in holders:
                        found = slot
                        break
                    asking.append(holders[slot])
        if found is None:
            return None
        while found != -1:
            share = holders[found] = wanted_by[found]
            slots[share], found = found, slots[share]
    return slots


def _too_large(job: Job, shares: Sequence[Share], sizes: Mapping[int, Resources]) -> str:
    for share in shares:
        if not (allowed := [sizes[slot] for slot in share.workers or sizes if slot in sizes]):
            return f"job {job.id} has no running worker {share.workers[0]}."
        if not _fitting(share, sizes, sizes):
            return (
                f"the step asks for {share.resources} in one worker, and job {job.id} has "
                f"{max(allowed)} there. Ask for less, or submit a larger job."
            )
    return (
        f"the step needs {len(shares)} different workers, and job {job.id} has too few that would "
        "do. Ask for fewer, or submit a larger job."
    )
