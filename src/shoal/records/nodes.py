"""A machine, or a named share of one."""

import re

from msgspec import Struct

from shoal.errors import InvalidArgument
from shoal.resources import Resources

LABEL_PATTERN = r"\w[\w-]{0,254}"


class NodeSpec(Struct, frozen=True, kw_only=True):
    name: str
    resources: Resources
    label: str = ""
    address: str = "127.0.0.1"  # where workers on other nodes reach the workers of this one


def check_label(label: str) -> str:
    """The empty label stands for none."""
    if label and not re.fullmatch(LABEL_PATTERN, label):
        raise InvalidArgument(
            f"{label[:80]!r} is not a label. Use letters, digits, _ and -, as in gpu-a100."
        )
    return label
