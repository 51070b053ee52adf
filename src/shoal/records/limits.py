"""How a node holds its workers to what they asked for."""

from typing import Literal

from msgspec import Struct


class NodeLimits(Struct, frozen=True):
    """The means by which a node limits its workers.

    With "watching", shoal measures their memory and limits nothing else. With "cgroups", the kernel
    limits what `enforced` lists, of "memory", "cpus", "processes" and "gpus". `reason` says why
    anything that was set up is missing.
    """

    method: Literal["cgroups", "watching"] = "watching"
    enforced: tuple[str, ...] = ()
    reason: str = ""
