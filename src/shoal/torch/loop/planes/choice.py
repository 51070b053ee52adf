"""How a group's workers agree on a plane."""

import os
import threading
import time
from functools import cache
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from msgspec import Struct

from shoal.collective.algorithms.reduction_order import plan_reduction
from shoal.errors import InvalidArgument
from shoal.protocol import environment
from shoal.protocol.codec import decode, encode
from shoal.torch.loop.planes.base import Plane
from shoal.torch.loop.planes.distributed import DistributedPlane
from shoal.torch.loop.planes.host import HostPlane, StagedPlane
from shoal.torch.loop.planes.process_group import ProcessGroup
from shoal.torch.transfers import on_gpu_of
from shoal.training.worker_group import WorkerGroup
from shoal.util.notices import warn

T = TypeVar("T", bound=Struct)

_SETTINGS = ("auto", "host", "nccl", "gloo")
_OLDEST_NCCL = (2, 27)  # 2.26 brought a sound abort, but can hang in the mode that it needs
_TRIAL_SECONDS = 60.0
_ROUND_SECONDS = 0.005
_TRIAL_LENGTH = 16_411


class _Offer(Struct, frozen=True):
    """What a worker has: one kind of device or "mixed", its GPU, and what rules its backend out."""

    setting: str
    kind: str
    gpu: str | None
    obstacle: str | None


class _Round(Struct, frozen=True):
    """How far a worker is with the trial of a new process group."""

    news: dict[str, bytes]
    has_passed: bool
    failure: str | None


def plane_for(group: WorkerGroup, parameters: list[torch.Tensor]) -> Plane:
    """Return the plane of a group. All its workers call this at the same point."""
    devices = {p.device for p in parameters if p.requires_grad} or {torch.device("cpu")}
    device = next(iter(devices))
    offers = _all_gather(group, "chose how gradients travel", _offer(devices))
    setting, kinds = _agreed_setting(offers), {offer.kind for offer in offers}
    is_staged = kinds.isdisjoint({"cpu", "mixed"})
    if setting == "auto" and kinds == {"cpu"}:
        setting = "host"
    # The survivors of a failure finish one step, which takes less time than NCCL does to start.
    if setting != "host" and not group.is_provisional:
        backend = _backend_for(setting)
        if (obstacle := _obstacle(group, offers)) is None:
            plane = DistributedPlane(backend, group, device)
            if (obstacle := _try_out(plane, group)) is None:
                return plane
            plane.process_group.close()
            ProcessGroup.faults[backend] = obstacle
        if setting != "auto":
            raise InvalidArgument(
                f"{environment.GRADIENTS} is {setting}, but {obstacle}. Leave it unset, and "
                "gradients will pass through host memory."
            )
        if group.mesh.rank == 0:
            _warn_once(f"gradients pass through host memory, and not over NCCL: {obstacle}.")
    return StagedPlane(group, device) if is_staged else HostPlane(group)


_warn_once = cache(warn)


def _backend_for(setting: str) -> str:
    return "gloo" if setting == "gloo" else "nccl"


def _offer(devices: set[torch.device]) -> _Offer:
    setting = os.environ.get(environment.GRADIENTS, "").strip().lower() or "auto"
    device, backend = next(iter(devices)), _backend_for(setting)
    kind = device.type if len(devices) == 1 else "mixed"
    gpu = str(torch.cuda.get_device_properties(device).uuid) if kind == "cuda" else None
    obstacle = None
    if kind == "mixed":
        obstacle = "has its parameters on several devices"
    elif (backend == "nccl") != (kind == "cuda"):
        obstacle = f"has its parameters on {device}"
    elif not dist.is_backend_available(backend):
        obstacle = f"has a torch without {backend}"
    elif backend == "nccl" and torch.cuda.nccl.version() < _OLDEST_NCCL:  # type: ignore[no-untyped-call]
        obstacle = "has an NCCL before 2.27, which cannot be relied on to survive a lost peer"
    elif backend in ProcessGroup.faults:
        obstacle = f"saw it fail earlier ({ProcessGroup.faults[backend]})"
    return _Offer(setting, kind, gpu, obstacle)


def _agreed_setting(offers: list[_Offer]) -> str:
    settings = sorted({offer.setting for offer in offers})
    if len(settings) > 1 or settings[0] not in _SETTINGS:
        raise InvalidArgument(
            f"{environment.GRADIENTS} is {' and '.join(map(repr, settings))}. Set it to nccl or "
            "to host in every worker, or leave it unset."
        )
    return settings[0]


def _obstacle(group: WorkerGroup, offers: list[_Offer]) -> str | None:
    users: dict[str, int] = {}
    for slot, offer in zip(group.slots, offers, strict=True):
        if offer.gpu and users.setdefault(offer.gpu, slot) != slot:
            return f"workers {users[offer.gpu]} and {slot} share a GPU"
        if offer.obstacle:
            return f"worker {slot} {offer.obstacle}"
    return None


def _try_out(plane: DistributedPlane, group: WorkerGroup) -> str | None:
    """Connect a plane, and return why it cannot serve unless its sums are the host plane's.

    All workers get the same answer. The backend starts on a thread that can be left behind, while
    this one passes on its store's news, and so notices a lost peer.
    """
    owners = [partition % group.mesh.size for partition in range(group.mesh.size + 2)]
    subtrees = plan_reduction(owners, group.mesh.rank).subtrees
    parts = {span.start: _awkward_numbers(span.start) for span in subtrees}
    expected = torch.empty(_TRIAL_LENGTH, dtype=torch.float32, device="cpu")
    HostPlane(group).allreduce(owners, parts, expected)
    verdicts: list[str | None] = []

    def trial() -> None:
        try:
            total = expected.new_empty(_TRIAL_LENGTH, device=plane.device)
            with on_gpu_of(total):
                plane.process_group.connect()
                plane.allreduce(owners, {at: x.to(plane.device) for at, x in parts.items()}, total)
                is_equal = torch.equal(total.cpu().view(torch.int32), expected.view(torch.int32))
            verdicts.append(None if is_equal else "its sums differ from those of the host")
        except Exception as error:
            verdicts.append(str(error).partition("\n")[0] or type(error).__name__)

    thread = threading.Thread(target=trial, name="shoal-trial", daemon=True)
    thread.start()
    store, deadline = plane.process_group.store, time.monotonic() + _TRIAL_SECONDS
    while True:
        thread.join(_ROUND_SECONDS)
        overdue = f"it took over {_TRIAL_SECONDS:g} s" if time.monotonic() > deadline else None
        has_passed, failure = (verdicts == [None], verdicts[0]) if verdicts else (False, overdue)
        group.check()  # an interrupt also fails a trial, but is no fault of the backend
        ours = _Round(store.take_news(), has_passed, failure)
        rounds = _all_gather(group, "started a process group", ours)
        for slot, theirs in zip(group.slots, rounds, strict=True):
            if theirs.failure:
                return f"a trial failed in worker {slot}: {theirs.failure}"
            store.learn(theirs.news)
        if all(theirs.has_passed for theirs in rounds):
            return None
        time.sleep(_ROUND_SECONDS if verdicts else 0)


def _awkward_numbers(seed: int) -> torch.Tensor:
    """Return numbers whose sum shows another order, a flushed denormal or another NaN."""
    rng = np.random.default_rng(seed)
    numbers = rng.standard_normal(_TRIAL_LENGTH) * 10.0 ** rng.integers(-3, 4, _TRIAL_LENGTH)
    numbers[:5] = -0.0, 1e-42, -np.nan, np.inf, (-1) ** seed * np.inf
    return torch.from_numpy(numbers.astype(np.float32))


def _all_gather(group: WorkerGroup, topic: str, ours: T) -> list[T]:
    return [decode(bytes(data), type(ours)) for data in group.all_gather(topic, encode(ours))]
