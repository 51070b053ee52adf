"""Slurm's job ids: `12`, `12_4`, `12_[4-9]`, `12.0`, and the plain number of an array's element.

Slurm gives every element a number of its own, and shoal does not. So that number is computed from
the element's id, above those of all other jobs, and can be turned back into it.
"""

import re
from typing import NamedTuple

from shoal.errors import InvalidArgument
from shoal.records.arrays import MAX_INDEX, element_id, parse_array

# Programs take a port from the number's last digits, so the strides are prime. They also use it as
# a seed, so it fits 32 bits for the indices that Slurm allows by default.
_SMALL_BASE, _SMALL_STRIDE = 10**9, 1009
_LARGE_BASE, _LARGE_STRIDE = 10**18, 10**9 + 7
_REFERENCE = re.compile(
    r"(?P<job>[0-9]{1,19})(?:_(?:(?P<index>[0-9]{1,9})|\[(?P<indices>[^]]+)\]|\*))?"
    r"(?:\.(?P<step>[0-9]{1,9}|batch|extern|interactive))?"
)
_COMMA = re.compile(r",(?![^\[]*\])")


class Reference(NamedTuple):
    """A job, array or element by shoal's id, and one of its steps if the user named one."""

    job: str
    step: str | None = None


def numeric_id(job: str) -> int:
    """Return `SLURM_JOB_ID` for shoal's id of a job or of an element."""
    array, is_element, index = job.partition("_")
    if not is_element:
        return int(job)
    if int(index) < _SMALL_STRIDE:
        return _SMALL_BASE + int(array) * _SMALL_STRIDE + int(index)
    return _LARGE_BASE + int(array) * _LARGE_STRIDE + int(index)


def job_id(text: str) -> str:
    """Return shoal's id for `12`, `12_4` or an element's number. Refuses any other text."""
    found = references(text)
    if len(found) != 1 or found[0].step is not None:
        raise _invalid(text)
    return found[0].job


def references(text: str) -> list[Reference]:
    """Parse a list such as `12,13_4,14_[1-3,7],15.0`, with one entry for each element named."""
    found = []
    for word in filter(None, map(str.strip, _COMMA.split(text))):
        if not (match := _REFERENCE.fullmatch(word)) or not int(match["job"]):
            raise _invalid(word)
        job = _from_number(int(match["job"]))
        if match["index"] is None and match["indices"] is None:
            found.append(Reference(job, match["step"]))
            continue
        try:
            indices = parse_array(match["index"] or match["indices"]).indices
        except InvalidArgument:
            raise _invalid(word) from None
        if "_" in job:
            raise _invalid(word)
        found += [Reference(element_id(job, index), match["step"]) for index in indices]
    return found


def _from_number(number: int) -> str:
    for base, stride in ((_LARGE_BASE, _LARGE_STRIDE), (_SMALL_BASE, _SMALL_STRIDE)):
        if number >= base:
            array, index = divmod(number - base, stride)
            if not array or index > MAX_INDEX:
                raise _invalid(str(number))
            return element_id(str(array), index)
    return str(number)


def _invalid(text: str) -> InvalidArgument:
    return InvalidArgument(f"Invalid job id: {text[:80]}")
