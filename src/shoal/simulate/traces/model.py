"""The records that every trace format is read into, and the description of a tabular format."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from shoal.records.arrays import parse_array
from shoal.records.jobs import Mode
from shoal.resources import Resources

Row = Mapping[str, str]  # the cells that are not empty, by column


class Unusable(Exception):
    """Raised for a trace row that must be skipped. The message is the reason."""


class TraceJob(Struct, frozen=True, kw_only=True):
    """One job of a workload trace.

    `duration` is its run time in seconds on all its `workers`. `resources` is per worker.
    """

    submit: float
    duration: float
    workers: int
    resources: Resources
    mode: Mode = Mode.GANG
    min_workers: int | None = None
    nodes: int | None = None  # that a gang is spread evenly over
    may_pack: bool = False  # if the config's nodes could never give that spread
    user: str = ""
    queues: tuple[str, ...] = ()  # names that may be its queue's, the likeliest first
    node_label: str | None = None
    priority: int = 0
    time_limit: float | None = None
    array: str | None = None  # as `--array` takes it; each element needs the whole `duration`
    hold: float = 0.0  # the seconds from its submission until it is released
    line: int = 0

    @property
    def count(self) -> int:
        """The number of jobs that this stands for: an array's elements, or else one."""
        return 1 if self.array is None else len(parse_array(self.array).indices)


class ReasonCount(Struct):
    """A reason for leaving rows or jobs out, with their count and the first one's line."""

    reason: str
    count: int
    first_line: int


class Reasons:
    """A counter of skipped rows or uncompleted jobs, by reason.

    Reasons that differ only in their numbers or quoted values count as one.
    """

    def __init__(self) -> None:
        self._found: dict[str, ReasonCount] = {}

    def add(self, reason: str, line: int) -> None:
        kind = re.sub(r"""'[^']*'|"[^"]*"|[\d.]+( \w+)?""", "", reason)
        self._found.setdefault(kind, ReasonCount(reason, 0, line)).count += 1

    def listed(self) -> list[ReasonCount]:
        return sorted(self._found.values(), key=lambda entry: -entry.count)


class Trace(Struct):
    """A parsed workload trace: its jobs, the rows skipped, and the assumptions made in reading."""

    format: str
    jobs: list[TraceJob] = []  # in the order of their submission
    skipped: Reasons = field(default_factory=Reasons)
    assumptions: list[str] = []

    def add(self, line: int, outcome: TraceJob | Unusable) -> None:
        if isinstance(outcome, Unusable):
            self.skipped.add(str(outcome), line)
        else:
            self.jobs.append(replace(outcome, line=line))

    def remark(self, text: str) -> None:
        if text not in self.assumptions:
            self.assumptions.append(text)


class Record(NamedTuple):
    """A row of a trace, and the job that it was read as or the reason that it is none."""

    line: int
    row: Row
    outcome: TraceJob | Unusable


def add_each(trace: Trace, records: Iterable[Record]) -> None:
    for record in records:
        trace.add(record.line, record.outcome)


class TableFormat(NamedTuple):
    """A trace format that has a header row: how to recognize it, and how to read a row.

    Column names are in lower case, without _ or spaces. `check` takes the header's columns, and
    raises an error or returns remarks for the user. `add` puts the rows' jobs in the trace, and
    joins the rows of one job if the format has several.
    """

    name: str
    required: Collection[str]  # a header must have all of these columns
    read: Callable[[Row], TraceJob]
    assumption: str = ""
    check: Callable[[Collection[str]], list[str]] = lambda columns: []
    excluded: Collection[str] = ()  # a header must have none of these columns
    add: Callable[[Trace, Iterable[Record]], None] = add_each
