"""A step's GPUs: how many it takes on each node, and which of them each task sees."""

import math
import re
from collections.abc import Callable, Sequence

from shoal.compat.slurm.steps.layout import Node, spread
from shoal.compat.slurm.steps.settings import Settings
from shoal.compat.slurm.syntax import values
from shoal.errors import InvalidArgument

# Returns the GPUs of a task, from its local rank and those of the step on its node.
Binding = Callable[[int, Sequence[int]], Sequence[int]]

_BINDING = re.compile(r"(?:verbose,)?(none|closest|single|per_task|map_gpu|mask_gpu)(?::(.*))?")
_ENTRY = re.compile(r"(?:0x)?([0-9a-f]{1,16})(?:\*([1-9]\d{0,3}))?")


def gpus_per_task(settings: Settings) -> int:
    """Return the GPUs of each task. The job's choice gives way to another on the command line."""
    others = settings.is_typed("gres", "gpus", "gpus-per-node", "ntasks-per-gpu")
    if others and not settings.is_typed("gpus-per-task"):
        return 0
    return _number(settings, "gpus-per-task") or 0


def gpus_per_node(settings: Settings) -> int | None:
    if (gres := settings.get("gres", values.parse_gres)) is not None:
        return gres[0].number
    return _number(settings, "gpus-per-node")


def gpus_of_step(settings: Settings, tasks: dict[Node, int]) -> list[int]:
    """Return how many GPUs a step takes on each of its nodes. By default it takes them all."""
    held = [len(node.gpus) for node in tasks]
    if (each := gpus_per_node(settings)) is not None:
        taken = [each] * len(held)
    elif (total := _number(settings, "gpus")) is not None:
        taken = spread(total, held if total <= sum(held) else [total] * len(held))
    elif each := gpus_per_task(settings):
        taken = [each * count for count in tasks.values()]
    elif sharing := settings.count("ntasks-per-gpu"):
        taken = [math.ceil(count / sharing) for count in tasks.values()]
    else:
        taken = held
    for node, number in zip(tasks, taken, strict=True):
        if number > len(node.gpus):
            raise InvalidArgument(
                f"Invalid generic resource (gres) specification: the step asks for {number} of "
                f"the GPUs on {node.host}, and the job holds {len(node.gpus)} there."
            )
    return taken


def binding_of(settings: Settings) -> Binding:
    if binding := settings.get("gpu-bind", _parse_binding):
        return binding
    if each := gpus_per_task(settings):
        return _per_task(each)
    sharing = settings.count("ntasks-per-gpu")
    return _single(sharing) if sharing else _all


def _number(settings: Settings, name: str) -> int | None:
    return settings.get(name, lambda text: values.parse_gpus(text).number)


def _parse_binding(text: str) -> Binding:
    if not (match := _BINDING.fullmatch(text.lower())):
        raise InvalidArgument("give none, closest, single:N, per_task:N, map_gpu: or mask_gpu:.")
    kind, argument = match[1], match[2] or ""
    if kind in ("none", "closest"):  # shoal does not bind CPUs, so every GPU is as close
        return _all
    if kind in ("single", "per_task"):
        return (_single if kind == "single" else _per_task)(values.parse_count(argument))
    masks: list[int] = []
    for word in argument.split(","):
        if not (entry := _ENTRY.fullmatch(word)):
            raise InvalidArgument(f"{kind} takes a number for each task, as in {kind}:1,2.")
        is_hex = kind == "mask_gpu" or not word.partition("*")[0].isdecimal()
        number = int(entry[1], 16 if is_hex else 10)
        masks += [number if kind == "mask_gpu" else 1 << min(number, 4096)] * int(entry[2] or 1)

    def masked(rank: int, gpus: Sequence[int]) -> Sequence[int]:
        mask = masks[rank % len(masks)]
        if gpus and mask >> len(gpus):
            raise InvalidArgument(f"--gpu-bind names a GPU beyond the step's {len(gpus)} a node.")
        return [gpu for at, gpu in enumerate(gpus) if mask >> at & 1]

    return masked


def _all(_: int, gpus: Sequence[int]) -> Sequence[int]:
    return gpus


def _single(sharing: int) -> Binding:
    return lambda rank, gpus: [gpus[rank // sharing % len(gpus)]] if gpus else []


def _per_task(each: int) -> Binding:
    return lambda rank, gpus: [
        gpus[at % len(gpus)] for at in range(rank * each, rank * each + min(each, len(gpus)))
    ]
