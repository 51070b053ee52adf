"""What every format is read into."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from msgspec import Struct, field

from shoal.records.jobs import Mode
from shoal.resources import Resources

Row = Mapping[str, str]  # the cells that are not empty, by column


class Unusable(Exception):
    """The row is skipped, for this reason."""


class TraceJob(Struct, frozen=True, kw_only=True):
    """`duration` is its run time with all its `workers`. `resources` is for each of them."""

    submit: float
    duration: float
    workers: int
    resources: Resources
    mode: Mode = Mode.GANG
    min_workers: int | None = None
    user: str = ""
    queues: tuple[str, ...] = ()  # names that may be its queue's, the likeliest first
    node_label: str | None = None
    priority: int = 0
    time_limit: float | None = None
    line: int = 0


class ReasonCount(Struct):
    reason: str
    count: int
    first_line: int


class Reasons:
    """Counts rows by reason. Reasons that differ only in their values count as one."""

    def __init__(self) -> None:
        self._found: dict[str, ReasonCount] = {}

    def add(self, reason: str, line: int) -> None:
        kind = re.sub(r"""'[^']*'|"[^"]*"|[\d.]+( \w+)?""", "", reason)
        self._found.setdefault(kind, ReasonCount(reason, 0, line)).count += 1

    def listed(self) -> list[ReasonCount]:
        return sorted(self._found.values(), key=lambda tallied: -tallied.count)


class Trace(Struct):
    format: str
    jobs: list[TraceJob] = []  # in the order of their submission
    skipped: Reasons = field(default_factory=Reasons)
    assumptions: list[str] = []


class TableFormat(NamedTuple):
    """A format with a header row. Columns are named in lower case, without _ or spaces."""

    name: str
    marks: Collection[str]  # a header with all of these is this format's
    read: Callable[[Row], TraceJob]
    assumption: str = ""
    check: Callable[[Collection[str]], list[str]] = lambda columns: []  # refuses, or gives remarks
    unless: Collection[str] = ()  # a header with any of these is not
