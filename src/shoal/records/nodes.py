"""A machine, or a named share of one."""

from msgspec import Struct

from shoal.resources import Resources


class NodeSpec(Struct, frozen=True, kw_only=True):
    name: str
    resources: Resources
    label: str = ""
    address: str = "127.0.0.1"  # where workers on other nodes reach the workers of this one
