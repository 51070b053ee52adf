"""Parsing Slurm's generic resources (GRES), as the AllocGRES and ReqGRES columns list them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from shoal.simulate.traces.model import Unusable

_GPU_PLUGIN_ID = "7696487"  # older accounting databases hold this in place of the name
_NOTHING = ("", "(null)", "n/a")
_DETAILS = re.compile(r"\((?:idx|s|cnt):[^)]*\)")  # as in gpu:2(IDX:0,3)
_ENTRY = re.compile(
    r"(?:per_(?P<per>job|node|task|socket):)?(?:gres[:/])?(?P<name>[\w.-]+)"
    r"(?::(?!\d+[kmgt]?b?$)\w[\w.+-]*)?(?:[:=](?P<count>\d{1,9})(?P<suffix>[kmgt]b?)?)?"
)


class Gres(NamedTuple):
    """One entry of a list of GRES. `per` is job, node, task or socket, if the entry says so."""

    name: str
    number: int
    per: str | None


def parse_gres(text: str) -> Iterator[Gres]:
    """Yield the entries of a list such as `gpu:a100:2,nic`. An entry with no count means one."""
    for entry in map(str.strip, _DETAILS.sub("", text.lower()).split(",")):
        if entry in _NOTHING:
            continue
        if (found := _ENTRY.fullmatch(entry)) is None:
            raise Unusable("is not a list of GRES, such as gpu:a100:2")
        name = "gpu" if found["name"] == _GPU_PLUGIN_ID else found["name"]
        if name == "gpu" and found["suffix"]:
            raise Unusable("is not a number of GPUs")
        yield Gres(name, int(found["count"] or 1), found["per"])
