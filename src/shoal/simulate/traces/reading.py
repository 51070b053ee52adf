"""Reading a trace or a node list from a file. The format is detected from the content."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice, pairwise
from pathlib import Path

from shoal.config.toml.nodes import MAX_NODES
from shoal.errors import InvalidArgument
from shoal.records.nodes import NodeSpec
from shoal.resources import Resources
from shoal.simulate.traces import cells, own, published, slurm, swf, times
from shoal.simulate.traces.cells import cell
from shoal.simulate.traces.lines import MAX_LINES, TOTALS, Header, headers_in, lines_of, rows_below
from shoal.simulate.traces.model import Record, Row, Trace, TraceJob, Unusable

_FORMATS = [published.ALIBABA, published.ITP, own.FORMAT, *slurm.FORMATS]
_NEEDED_COLUMNS = {
    "a trace of Alibaba's pods": ("cpu_milli", "creation_time", "deletion_time", "scheduled_time"),
    "a CSV trace": ("submit", "duration"),
}
_NODE_COLUMNS = {"cpumilli", "memorymib", "gpu"}
_HEADER_SEARCH_LINES = 1000


def read_trace(path: Path) -> Trace:
    with _error_context(path):
        lines = lines_of(path)
        top = list(islice(lines, _HEADER_SEARCH_LINES))
        trace = _read_table(top, lines) or _read_swf(top, lines)
        if not trace.jobs:
            found = trace.skipped.listed()
            cause = f". Line {found[0].first_line} is skipped: {found[0].reason}" if found else ""
            raise InvalidArgument(f"it has no job to replay{cause}.")
        if sum(job.count for job in trace.jobs) > MAX_LINES:
            raise InvalidArgument(
                f"with its arrays' elements it has over {MAX_LINES:,} jobs. Take a part of it."
            )
        trace.jobs.sort(key=lambda job: (job.submit, job.line))
        if meaning := times.other_meaning([job.submit for job in trace.jobs]):
            raise InvalidArgument(
                f"line {trace.jobs[0].line}: {trace.jobs[0].submit} could be seconds, or "
                f"{meaning}. Write dates like 2026-03-31 14:05:00, or count the seconds from 0."
            )
        return trace


def read_nodes(path: Path) -> list[NodeSpec]:
    """Read a CSV list of nodes, such as the one published with Alibaba's trace.

    GPU models do not become node labels, because no replayed job asks for a model.
    """
    with _error_context(path):
        lines = list(islice(lines_of(path), MAX_NODES + _HEADER_SEARCH_LINES + 1))
        if (header := _node_header(lines[:_HEADER_SEARCH_LINES])) is None:
            raise InvalidArgument("a list of nodes has the columns cpu_milli, memory_mib and gpu.")
        nodes: list[NodeSpec] = []
        for line, row in rows_below(header, lines[header.line - 1 :]):
            with _error_context(f"line {line}"):
                if row is TOTALS:
                    continue
                if isinstance(row, Unusable):
                    raise row
                cpus, mebibytes = (
                    cell(row, name, cells.count) for name in ("cpu_milli", "memory_mib")
                )
                resources = Resources(cpus, mebibytes << 20, cell(row, "gpu", cells.count, 0))
                nodes.append(NodeSpec(name=f"node-{len(nodes)}", resources=resources))
        if not 0 < len(nodes) <= MAX_NODES:
            raise InvalidArgument(f"it must list from 1 to {MAX_NODES:,} nodes.")
        return nodes


def _read_table(top: list[str], rest: Iterator[str]) -> Trace | None:
    for header in _headers(top):
        columns = set(header.columns)
        for kind in _FORMATS:
            if columns.issuperset(kind.required) and columns.isdisjoint(kind.excluded):
                remarks = [kind.assumption, *kind.check(header.columns)]
                trace = Trace(kind.name, assumptions=list(filter(None, remarks)))
                rows = rows_below(header, chain(top[header.line - 1 :], rest))
                kind.add(trace, _records(rows, kind.read))
                return trace
    return None


def _read_swf(top: list[str], rest: Iterator[str]) -> Trace:
    if any(map(swf.is_job, top)):
        trace = Trace(swf.NAME, assumptions=[swf.ASSUMPTION])
        swf.add_jobs(trace, _records(swf.rows(chain(top, rest)), swf.read))
        return trace
    if _node_header(top):
        raise InvalidArgument("this lists nodes. Give it as --nodes, and the pods as the trace.")
    _refuse_incomplete_header(top)
    raise InvalidArgument(
        "this is no trace that shoal knows. Give a CSV whose header has `submit` and `duration`, "
        "the output of `sacct -P` with its header, or a file in the Standard Workload Format."
    )


def _refuse_incomplete_header(top: list[str]) -> None:
    """Raise an error that names what is missing, if a line is nearly the header of some format."""
    for header in _headers(top):
        for name, needed in _NEEDED_COLUMNS.items():
            missing = [column for column in needed if column.replace("_", "") not in header.columns]
            if 2 * len(missing) <= len(needed):
                raise InvalidArgument(
                    f"line {header.line}: the header lacks {' and '.join(missing)}, which {name} "
                    "needs. Export the trace with it, or rename the column that holds it."
                )
    if any(line.startswith("-----") and "JobID" in above for above, line in pairwise(top)):
        raise InvalidArgument("sacct cuts its cells short in this layout. Run it again with -P.")


def _records(
    rows: Iterable[tuple[int, Row | Unusable]], read: Callable[[Row], TraceJob]
) -> Iterator[Record]:
    """Read each row as a job, and refuse submit times that mix dates and numbers."""
    first_of_kind: dict[bool, int] = {}  # the lines with the first date, and the first number
    for line, row in rows:
        if isinstance(row, Unusable):
            yield Record(line, {}, row)
            continue
        outcome: TraceJob | Unusable
        try:
            outcome = read(row)
            first_of_kind.setdefault(times.is_date(row.get("submit", "")), line)
        except Unusable as reason:
            outcome = reason.with_traceback(None)
        except InvalidArgument as error:
            raise InvalidArgument(f"line {line}: {error}") from None
        yield Record(line, row, outcome)
    if len(first_of_kind) > 1:
        raise InvalidArgument(
            f"line {first_of_kind[True]} was submitted on a date, and line {first_of_kind[False]} "
            "at a number of seconds. Use one of the two throughout."
        )


def _headers(top: list[str]) -> Iterator[Header]:
    return headers_in(top, lambda name: own.SYNONYMS.get(name, name))


def _node_header(lines: list[str]) -> Header | None:
    headers = headers_in(lines, str)
    return next((header for header in headers if _NODE_COLUMNS.issubset(header.columns)), None)


@contextmanager
def _error_context(place: object) -> Iterator[None]:
    try:
        yield
    except (InvalidArgument, Unusable) as error:
        raise InvalidArgument(f"{place}: {error}") from None
