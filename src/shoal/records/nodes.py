"""The description of a node, which is a machine or a named share of one."""

import re

from msgspec import Struct, field

from shoal.errors import InvalidArgument
from shoal.resources import Resources

LABEL_PATTERN = r"\w[\w-]{0,254}"
MAX_DRAIN_REASON = 500


# Field names are spelt out so that renaming an attribute cannot change the job database.


class NodeSpec(Struct, frozen=True, kw_only=True):
    """A node's name, resources, label (as in YARN) and network address."""

    name: str = field(name="name")
    resources: Resources = field(name="resources")
    label: str = field(name="label", default="")
    # Where workers on other nodes reach the workers of this one.
    address: str = field(name="address", default="127.0.0.1")
    # The variables that the config gives this node's workers, as names and values.
    variables: tuple[tuple[str, str], ...] = field(name="variables", default=())
    # The GPUs of a local node, by UUID where NVML knows them. Ray chooses those of its own nodes.
    gpu_names: tuple[str, ...] = field(name="gpu_names", default=())


def name_order(name: str) -> tuple[str, int, str]:
    """Return a sort key for the names of nodes or hosts, by which gpu2 comes before gpu10."""
    return name.rstrip("0123456789"), len(name), name


def check_label(label: str) -> str:
    """Return a node label if it is valid, or raise InvalidArgument. Empty means no label."""
    if label and not re.fullmatch(LABEL_PATTERN, label):
        raise InvalidArgument(
            f"{label[:80]!r} is not a label. Use letters, digits, _ and -, as in gpu-a100."
        )
    return label


def check_drain_reason(reason: str) -> str:
    """Return an admin's reason for a drain as one line, or raise InvalidArgument."""
    if len(reason) > MAX_DRAIN_REASON:
        raise InvalidArgument(
            f"the reason has {len(reason)} characters. Shorten it to {MAX_DRAIN_REASON}."
        )
    return " ".join(reason.split())
